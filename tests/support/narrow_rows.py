"""Checks of the row kernels on bfloat16, for any engine."""

import numpy as np
from support import launch
from support.narrow import assert_every_mix_rounds_once

from graph.engines.dtypes import bfloat16
from graph.verify.bits.edge_cases import row_edges
from graph.verify.bits.kernel_cases import cases, norms, reductions, softmaxes
from graph.verify.bits.operands import Case, Maker


def check_narrow_rows(run, families=(reductions, softmaxes, norms, row_edges)):
    rng = np.random.default_rng(0)
    for family in families:
        for case in cases(family, "float32"):
            assert_every_mix_rounds_once(run, case, rng)
            launch.native(case.kernel, case.outs, case.ins, case.params)  # for the case after it
    tensors = [Maker("float32").normal(n) for n in (2100, 5, 31)]
    assert_every_mix_rounds_once(run, Case("sum_squares", [np.array(np.nan)], tensors), rng)


def check_narrow_addend(run):
    m = Maker("float32")
    g, x, stats, dx = m.normal(5, 43), m.normal(5, 43), m.normal(5, 2), m.blank(5, 43)
    run("norm_grad", [dx, None, None], [g, x, None, stats, None], (1,))
    for addend in (m.normal(5, 43), m.normal(5, 43).astype(bfloat16())):
        total = m.blank(5, 43).astype(bfloat16())
        run("norm_grad", [total, None, None], [g, x, None, stats, addend], (1,))
        expected = dx.astype(bfloat16()).astype("float32") + addend
        assert total.tobytes() == expected.astype(bfloat16()).tobytes()
