"""bfloat16 operands of the CPU kernels, and conversions to bfloat16."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from support import launch
from support.narrow import assert_every_mix_rounds_once, assert_rounds_once, may_be_narrow

from graph.engines.dtypes import FLOAT32, INT64, bfloat16
from graph.engines.kernels import KERNELS
from graph.engines.program import Program, single
from graph.verify.bits.kernel_cases import FAMILIES, cases
from graph.verify.bits.operands import Case, Maker

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_narrow_launch_is_the_wide_one_rounded_once(family):
    rng = np.random.default_rng(0)
    for case in cases(family, "float32"):
        assert_every_mix_rounds_once(launch.native, case, rng)
        launch.native(case.kernel, case.outs, case.ins, case.params)  # the next case may read it


def test_every_kernel_with_narrow_operands_has_such_a_case():
    every = [case for family in FAMILIES for case in cases(family, "float32")]
    marked = {name for name, it in KERNELS.items() if any(x.narrow for x in it.outs + it.ins)}
    assert marked <= {case.kernel for case in every if may_be_narrow(case)}


# (m, n, k): skinny, streamed and swapped products, odd strides, several passes, and two waves.
PRODUCTS = [
    (1, 1100, 131),
    (1, 700, 512),
    (3, 200, 700),
    (9, 70, 70),
    (300, 1, 90),
    (53, 35, 1100),
    (101, 70, 300),
    (20, 24, 0),
    (900, 700, 520),
]


@pytest.mark.parametrize("sizes", PRODUCTS, ids=str)
def test_matmul_keeps_its_sums_in_float32_on_every_path(sizes):
    (m, n, k), make, rng = sizes, Maker("float32"), np.random.default_rng(0)
    biased = single("add", FLOAT32, (None, None))
    lefts = [make.normal(m, k), make.normal(k, m).T]
    rights = [make.normal(k, n), make.normal(n, k).T]
    if m * n < 10_000:
        lefts.append(make.normal(m, 2 * k)[:, ::-2])
        rights.append(make.normal(k, 2 * n)[:, ::2])
    for turn, (a, b) in enumerate(product(lefts, rights)):
        extras = [make.normal(n)] * (turn % 2)
        case = Case("matmul", [make.blank(m, n)], [a, b, *extras], (biased if extras else None,))
        run = partial(launch.native, threads=1 + turn % 3)
        if m * n < 100_000:
            assert_every_mix_rounds_once(run, case, rng)
        elif turn in (1, 2):
            assert_rounds_once(run, case, may_be_narrow(case))


def converted(x, program=None):
    out = np.empty(x.shape, bfloat16())
    launch.native("map", [out], [x], (program or single(None, x.dtype, (None,)),))
    return out.view(np.uint16)


def test_float32_rounds_to_nearest_and_ties_to_even():
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(FLOAT32)
    with np.errstate(invalid="ignore"):
        want = x.astype(bfloat16()).view(np.uint16)
    rounded_first = Program(FLOAT32, 1, (), (("round_to_bfloat16", (0,)),), (1,))
    assert np.array_equal(converted(x), want)
    assert np.array_equal(converted(x, rounded_first), want)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_wider_number_is_rounded_once_and_not_through_float32(sign):
    tie, one = 1 + 2.0**-8, 0x3F80 | (sign < 0) << 15
    floats = sign * np.array([tie - 2.0**-40, tie, tie + 2.0**-40, 1e300, 1e-300])
    assert converted(floats).tolist() == [one, one, one + 1, one + 0x4000, one - 0x3F80]
    integers = sign * (2**60 + 2**52 + np.array([-1, 0, 1], INT64))
    assert converted(integers).tolist() == [one + (60 << 7) + up for up in (0, 0, 1)]
    for x in (floats, integers):  # as arrays are cast on their way in
        with np.errstate(all="ignore"):
            assert np.array_equal(x.astype(bfloat16()).view(np.uint16), converted(x))
