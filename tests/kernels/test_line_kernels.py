"""The CPU's scatters, prefix scans and sorts against the NumPy reference."""

from itertools import product

import numpy as np
import pytest
from support import launch
from support.rows import FLOATS

from graph.verify.bits.kernel_cases import cases, cumulations, scatters, sorts

pytestmark = pytest.mark.usefixtures("isa")


@FLOATS
@pytest.mark.parametrize("family", [scatters, cumulations, sorts], ids=lambda it: it.__name__)
def test_they_equal_the_reference(family, dtype):
    for got, want in zip(cases(family, dtype), cases(family, dtype), strict=True):
        launch.native(got.kernel, got.outs, got.ins, got.params)
        launch.numpy(want.kernel, want.outs, want.ins, want.params)
        whole = [out if out.base is None else out.base for out in (*got.outs, *want.outs)]
        np.testing.assert_array_equal(*whole, f"{got.kernel} {got.params}")


@FLOATS
def test_the_first_k_of_long_lines_in_any_order_on_any_threads(dtype):
    rising = np.arange(3001, dtype=dtype)
    shuffled = np.random.default_rng(0).permutation(rising)
    x = np.stack([rising, -rising, shuffled, shuffled // 500, 0 * rising, np.nan * rising])
    for k, threads in product([1, 2, 33, 700, 3001], [1, 3]):
        got = np.empty((len(x), k, 1), "int64")
        launch.native("sort", [got], [x[..., None]], (0, 0), threads)
        np.testing.assert_array_equal(got[..., 0], x.argsort(kind="stable")[:, :k])


@pytest.mark.parametrize(("bad", "from_end"), [(4, 1), (-5, 1), (-1, 0)])
def test_a_scatter_writes_nothing_if_its_last_index_is_bad(bad, from_end):
    out = np.zeros((2, 4, 3))
    indices = np.broadcast_to(np.array([0, 1, bad])[:, None], (2, 3, 3))
    with pytest.raises(IndexError) as caught:
        launch.native("scatter", [out], [indices, np.ones((2, 3, 3))], (from_end,))
    assert caught.value.args == (bad, 4) and not out.any()
