"""Optimizers and weighted steps, on the CUDA engine."""

import copy

import numpy as np
import pytest
from support.models import assert_same_bits, builder, uncompiled_step
from support.optimizers import KINDS, Factored, everything, follows_float32
from support.tables import is_sparse, trained

import graph
from graph import GraphError, Parameter, ops, optim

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


@pytest.mark.parametrize("kind", ["amsgrad", "momentum", "lion"])
def test_a_master_has_the_bits_of_a_float32_parameter(kind):
    follows_float32(KINDS[kind], True, "cuda")
    follows_float32(KINDS[kind], False, "cuda")


def test_weighted_calls_go_on_in_a_copy_and_from_a_file(tmp_path):
    b, w = builder("cuda"), Parameter(np.zeros(2, "f"))
    g, opt = b.build(ops.sum(w * b.input("x"))), optim.SGD([w], 1)
    step = g.compile(opt, accumulate=2, weight=b.input("n"), on_nonfinite="skip")
    step([4.0, 0], 1)
    with pytest.raises(GraphError, match="weight is negative"):
        step([4.0, 0], -1)
    graph.save(tmp_path / "run", g, opt)
    twin = copy.deepcopy(step)
    step([9.0, 9], 9)
    graph.load(tmp_path / "run", g, opt)
    for each in step, twin:
        each([0, 4.0], 3)
        assert each.optimizer.params[0].state.read().tolist() == [-1, -3]


@pytest.mark.parametrize("kind", [optim.SGD, optim.SparseAdam])
def test_an_update_of_some_rows_has_the_bits_of_the_cpu(kind):
    step, found = trained(kind, "compiled", builder("cuda"))
    assert_same_bits(found, trained(kind, "walked")[1])
    assert is_sparse(step)
