"""Optimizers that are written in ops, on the CUDA engine."""

import numpy as np
import pytest
from support.models import assert_same_bits, builder, uncompiled_step
from support.optimizers import Factored, everything

import graph
from graph import Parameter, ops, optim

pytestmark = pytest.mark.usefixtures("gpu")
pytest.importorskip("cupy")


@pytest.mark.parametrize("kind", [Factored, optim.RMSprop, optim.Adam, optim.Muon])
def test_they_follow_the_native_engine_and_resume(kind, tmp_path):
    def trained(engine, compiled):
        w = Parameter(np.linspace(-1, 2, 15, dtype="f").reshape(3, 5))
        g, opt = builder(engine).build(ops.sum(w * w)), kind([w], 0.1, max_grad_norm=1.0)
        step = g.compile(opt) if compiled else uncompiled_step(g, opt)
        for turn in range(4):
            opt.param_groups[0].update(lr=0.1 / (1 + turn), weight_decay=turn)
            if turn == 2 and compiled:
                graph.save(tmp_path / "run", g, opt)
                step()
                graph.load(tmp_path / "run", g, opt)
            step()
        return everything(opt)

    assert_same_bits(found := trained("cuda", True), trained("cuda", False))
    for ours, expected in zip(found, trained("native", False)):
        np.testing.assert_allclose(ours, expected, 1e-5)
