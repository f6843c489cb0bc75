"""Each WGSL kernel against the NumPy reference, within an adapter's own limits and small ones."""

import numpy as np
import pytest
from support.on_device import assert_near_the_reference, assert_stops_at_a_bad_index
from support.on_wgpu import PAGE, new_engine

from graph.engines.kernels import KERNELS
from graph.engines.modes import CumulateKind, ReduceKind
from graph.engines.wgpu.launches import LOWERINGS
from graph.verify.bits.kernel_cases import FAMILIES, cases
from graph.verify.bits.operands import Case, Maker, owner_of

LONG = 70_000  # more than the iterations that lavapipe allows a thread


def ported(family):
    """One formula at a time is left to the tests of the library."""
    return [
        it
        for it in cases(family, "float32")
        if it.kernel in LOWERINGS and not (it.kernel == "map" and it.outs[0].shape == (21,))
    ]


def fits_small_limits(case):
    arrays = [x for x in (*case.outs, *case.ins) if x is not None]
    return sum(owner_of(x).nbytes for x in arrays) < 2 * PAGE


PORTED = [family for family in FAMILIES if ported(family)]


@pytest.mark.parametrize("family", PORTED, ids=lambda family: family.__name__)
def test_kernels_match_the_reference(family):
    assert_near_the_reference(new_engine(), ported(family), np.float32)


@pytest.mark.parametrize("family", PORTED, ids=lambda family: family.__name__)
def test_the_largest_cases_that_fit_match_it_within_small_limits(family):
    """Each way in which operands fall on pages is a pipeline, so this takes two of each kernel."""
    every = ported(family)
    fitting = sorted(filter(fits_small_limits, every), key=lambda it: size(it.outs))
    by_kernel = {it.kernel: [x for x in fitting if x.kernel == it.kernel][-2:] for it in fitting}
    chosen = [case for some in by_kernel.values() for case in some]
    assert chosen
    ids = {id(it) for it in chosen}
    # A gradient reads what its forward case wrote.
    needed = [it for it in every if ids & {id(link) for link in it.chain()}]
    assert_near_the_reference(new_engine(small=True), needed, np.float32)


def size(arrays):
    return sum(x.size for x in arrays if x is not None)


def test_it_has_every_primitive_and_every_kernel_is_tested():
    tested = {case.kernel for family in PORTED for case in ported(family)}
    assert {name for name, it in KERNELS.items() if it.primitive} <= set(LOWERINGS) == tested


def test_work_that_is_too_long_for_one_thread_takes_several_grids():
    m = Maker("float32")
    whole = m.integers(-3, 4, 1, LONG, 2).astype("f4")  # so that every sum is exact
    indices = np.where(m.uniform(0, 1, 1, LONG, 1) < 0.97, -1, m.integers(0, 5, 1, LONG, 1))
    indices = np.broadcast_to(indices, whole.shape)
    long = [
        Case("matmul", [m.blank(2, 2)], [whole[0].T, whole[0]], (None,)),
        Case("reduce", [m.blank(1, 2)], [whole], (ReduceKind.SUM, 1.0)),
        Case("cumulate", [m.blank(*whole.shape)], [whole, None], (CumulateKind.SUM, True)),
        Case("sort", [m.integers(0, 1, *whole.shape)], [whole], (True, False)),
        Case("gather_grad", [m.normal(1, 5, 2).round()], [indices, whole]),
        Case("scatter", [m.normal(1, 5, 2)], [indices, m.normal(*whole.shape)], (True,)),
    ]
    assert_near_the_reference(new_engine(), long, np.float32)


def test_the_first_bad_index_is_reported_and_nothing_is_written():
    assert_stops_at_a_bad_index(new_engine(), 700)
