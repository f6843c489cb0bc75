"""Each CUDA kernel against the NumPy reference."""

import numpy as np
import pytest
from support.on_device import (
    ExactEngine,
    assert_bits_of_the_cpu,
    assert_near_the_reference,
    assert_stops_at_a_bad_index,
)
from support.variants import VARIANT_FAMILIES

from graph.engines import kernels
from graph.engines.cuda.launches import LOWERINGS
from graph.verify.bits.kernel_cases import FAMILIES, cases
from graph.verify.bits.operands import Maker, Mirror

DTYPES = ("float32", "float64")
KERNELS = [name for name, kernel in kernels.KERNELS.items() if not kernel.cpu_only]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_kernels_match_the_reference(gpu_in_both_orders, family, dtype):
    assert_near_the_reference(ExactEngine(), cases(family, dtype), dtype)


def test_every_kernel_of_the_table_is_ported_and_tested():
    tested = {case.kernel for family in FAMILIES for case in cases(family, "float32")}
    assert set(KERNELS) == set(LOWERINGS) == tested


@pytest.mark.every_variant
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", VARIANT_FAMILIES, ids=lambda family: family.__name__)
def test_kernels_have_the_bits_of_the_cpu(gpu, family, dtype):
    assert_bits_of_the_cpu(cases(family, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_padding_a_product_keeps_the_sign_of_a_zero(gpu, dtype):
    mirror = Mirror(ExactEngine())
    tiny = np.finfo(dtype).tiny
    out = np.ones((1, 1), dtype)
    mirror.launch("matmul", [out], [np.full_like(out, tiny), np.full_like(out, -tiny)], (None,))
    assert mirror.read(out) == 0 and np.signbit(mirror.read(out))


def test_a_sum_has_the_same_bits_along_any_axis_and_with_zeros_after_it(gpu):
    mirror, x = Mirror(ExactEngine()), Maker("float32").normal(1, 2500, 5)
    sums = []
    for view in (x, np.asfortranarray(x), np.pad(x, ((0, 0), (0, 900), (0, 0)))):
        out = np.zeros((1, 5), "float32")
        mirror.launch("reduce", [out], [view], (0, 1.0))
        sums.append(mirror.read(out).tobytes())
    assert len(set(sums)) == 1


def test_a_single_query_has_the_bits_that_it_has_among_others(gpu):
    mirror, m = Mirror(ExactEngine()), Maker("float32")
    q, k, v, bias = m.normal(1, 2, 6), m.normal(1, 300, 3), m.normal(1, 300, 5), m.normal(300)
    bias[:7] = bias[100:110] = bias[290:] = -np.inf
    results = []
    for queries in (1, 2):
        outs = m.blank(1, queries, 10), m.blank(1, 2, queries, 2)
        ins = q[:, :queries], k, v, None, np.broadcast_to(bias, (1, 2, queries, 300)), None
        mirror.launch("attention", outs, ins, (2, 1, 0, 0.7, 0.0, 0))
        out, stats = map(mirror.read, outs)
        results.append((out[:, 0].tobytes(), stats[:, :, 0].tobytes()))
    assert results[0] == results[1]


@pytest.mark.parametrize("n", [3, 700, 40000])
def test_the_first_bad_index_is_reported_and_nothing_is_written(gpu_in_both_orders, n):
    assert_stops_at_a_bad_index(ExactEngine(), n)
