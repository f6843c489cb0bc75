"""The instruction sets against each other, on the launches that test the CUDA kernels."""

import numpy as np
import pytest
from support import launch

from graph.engines import _kernels
from graph.engines.dtypes import is_float
from graph.engines.kernels import KERNELS
from graph.engines.native import HAS_FMA
from graph.verify.bits.edge_cases import row_edges
from graph.verify.bits.hashes import canonical_bytes
from graph.verify.bits.kernel_cases import FAMILIES, cases

BEST = _kernels.ISAS[0]
# These never multiply and add in one step, so a build without FMA has their bits too.
NEVER_FUSE = {"reduce", "hadamard", "dropout", "accumulate", "pool2d", "pool2d_grad"}
NEVER_FUSE |= {"gather", "gather_grad", "scatter", "cumulate", "embedding", "embedding_grad"}
NEVER_FUSE |= {"batch_stats", "batch_norm_grad", "sum_squares"}


def results(family, dtype, isa):
    """Each output, with its kernel and about how many input elements go into one of its own."""
    for case in cases(family, dtype):
        launch.native(case.kernel, case.outs, case.ins, case.params, isa=isa)
        largest = max((x.size for x in case.ins if x is not None), default=0)
        for out in case.outs:
            if out is not None:
                yield case.kernel, largest // max(out.size, 1), out.copy()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("family", [*FAMILIES, row_edges], ids=lambda family: family.__name__)
def test_an_isa_agrees_with_the_best(isa, family, dtype):
    """One side takes the default that the fixture selects, and the other names its own."""
    pairs = zip(results(family, dtype, None), results(family, dtype, BEST), strict=True)
    for (kernel, terms, got), (*_, want) in pairs:
        if not is_float(want.dtype):
            np.testing.assert_array_equal(got, want, kernel)
        elif HAS_FMA[isa] or kernel in NEVER_FUSE or isa == BEST:
            assert canonical_bytes(got) == canonical_bytes(want), kernel
        else:
            scale = np.abs(want).max(where=np.isfinite(want), initial=1)
            # A sum of n terms of about 1 makes n roundings of about sqrt(n) epsilons, which add up
            # to about n epsilons however small the sum itself comes out.
            limit = (32 * scale + terms) * np.finfo(dtype).eps
            np.testing.assert_allclose(got, want, 0, limit, err_msg=kernel)


@pytest.mark.parametrize("chosen", _kernels.ISAS)
def test_a_launch_runs_on_the_isa_that_it_names_and_leaves_the_default(isa, chosen):
    """-1 + (1 + e)(1 - e) is -e^2 by a fused multiply-add, and 0 without one."""
    e, out = 2.0**-30, np.ones((1, 1))
    a, b = np.array([[-1, 1 + e]]), np.array([[1], [1 - e]])
    launch.native("matmul", [out], [a, b], [None], isa=chosen)
    assert out.item() == (-e * e if HAS_FMA[chosen] else 0)
    assert _kernels.isa() == isa


@pytest.mark.parametrize("number", [-1, len(_kernels.ISAS), 2**32])
def test_an_isa_that_this_cpu_lacks_is_refused(number):
    with pytest.raises(ValueError, match=f"this CPU has no ISA number {number}"):
        _kernels.scratch(KERNELS["accumulate"].id, (), (), (), 1, number)
