"""Each formula on each ISA against the NumPy reference."""

import itertools

import numpy as np
import pytest
from support import launch

from graph.engines import _kernels
from graph.engines.numpy.formulas import FORMULAS
from graph.engines.program import ARITIES, INTEGER_FORMULAS, single
from graph.verify.bits.hashes import canonical_bytes

FLOATS = [np.dtype("float32"), np.dtype("float64")]
INT64 = np.dtype("int64")
EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 1e10, -1e10, np.inf, -np.inf, np.nan]
# These subtract terms of about the size of their operands, or magnify the rounding of one.
CANCELLING = {"gelu", "gelu_tanh"} | {
    f"{name}_grad" for name in ("gelu", "gelu_tanh", "silu", "mish", "logistic_loss", "softplus")
}
CANCELLING |= {"softplus", "logistic_loss", "logistic_loss_grad_t"}

pytestmark = pytest.mark.usefixtures("isa")


def run(engine, name, operands):
    out = np.empty_like(operands[0])
    engine("map", [out], operands, [single(name, out.dtype, (None,) * len(operands))])
    return out


def grid(values, name, dtype):
    rows = list(itertools.product(values, repeat=ARITIES[name]))
    return [np.ascontiguousarray(column) for column in np.array(rows, dtype).T]


def assert_matches_reference(name, operands):
    if name == "relu_grad":
        operands[1] = np.maximum(operands[1], 0)
    if name in ("huber", "smooth_l1"):
        operands[2] = np.abs(operands[2])  # the width
    got, want = run(launch.native, name, operands), run(launch.numpy, name, operands)
    info = np.finfo(got.dtype)
    atol = 64 * info.eps if name in CANCELLING else info.smallest_normal
    np.testing.assert_allclose(got, want, rtol=4 * info.eps, atol=atol)


def test_the_reference_has_exactly_the_formulas_of_the_header():
    assert sorted(FORMULAS) == sorted(_kernels.FORMULAS)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", _kernels.FORMULAS)
def test_ordinary_values(name, dtype):
    rng = np.random.default_rng(0)
    assert_matches_reference(
        name, [rng.normal(0, 2, 1001).astype(dtype) for _ in range(ARITIES[name])]
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", _kernels.FORMULAS)
def test_zeros_infinities_and_nan(name, dtype):
    values = EDGES if ARITIES[name] < 4 else [0, 0.5, -1, 2, np.inf, np.nan]
    operands = np.array(grid(values, name, dtype))
    if name in CANCELLING or name == "power_grad_a":
        # Only x may be huge: a huge factor would magnify the cancellation, and float32 has no
        # b - 1 for a huge exponent.
        factors = np.delete(operands, int("grad" in name), axis=0)
        operands = operands[:, (np.abs(factors) != 1e10).all(axis=0)]
    assert_matches_reference(name, list(operands))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_bits_do_not_depend_on_place_or_neighbours(dtype):
    rng = np.random.default_rng(1)
    values = np.concatenate([rng.normal(0, 3, 60), EDGES, [1e30, 1e-40]]).astype(dtype)
    for name in _kernels.FORMULAS:
        operands = [rng.permutation(values) for _ in range(ARITIES[name])]
        whole = run(launch.native, name, operands)
        for part in (slice(3, None), slice(70, 71), slice(None, None, -3)):
            alone = run(launch.native, name, [x[part] for x in operands])
            assert canonical_bytes(alone) == canonical_bytes(whole[part]), name


@pytest.mark.parametrize("name", ["sin", "tan", "tanh", "sinh", "expm1", "log1p", "erf", "cbrt"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zero_keeps_its_sign(name, dtype):
    result = run(launch.native, name, [np.array([0.0, -0.0], dtype)])
    assert np.signbit(result).tolist() == [False, True]


@pytest.mark.parametrize("name", ["remainder", "hypot", "arctan2", "power"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_pairs_of_any_size(name, dtype):
    drawn = np.random.default_rng(2).bytes(40_000 * dtype.itemsize)
    pairs = np.frombuffer(drawn, dtype).reshape(2, -1)
    assert_matches_reference(name, list(np.where(np.isnan(pairs), np.nan, pairs)))


def test_float64_powers_are_accurate_up_to_overflow_and_exact_where_they_can_be():
    rng = np.random.default_rng(3)
    bases = np.concatenate([rng.uniform(0.5, 2, 2000), 1 + 2 ** rng.uniform(-52, 0, 2000)])
    operands = [bases, rng.uniform(-708, 709, 4000) / np.log(bases)]
    np.testing.assert_array_max_ulp(run(launch.native, "power", operands), np.power(*operands), 1)
    whole = np.array([(a, n, a**n) for a in range(-20, 21) for n in range(13)], float).T.copy()
    assert run(launch.native, "power", list(whole[:2])).tolist() == whole[2].tolist()
    roots = np.arange(-1000.0, 1000)
    assert run(launch.native, "cbrt", [roots * roots * roots]).tolist() == roots.tolist()


def test_float64_angles_next_to_a_multiple_of_a_right_angle():
    counts = np.round(2 ** np.random.default_rng(4).uniform(0, 50, 2000))
    for name in ("sin", "cos", "tan"):
        assert_matches_reference(name, [counts * (np.pi / 2)])
    nearest_of_all = np.array([6381956970095103 * 2.0**797])
    cosine = run(launch.native, "cos", [nearest_of_all])
    np.testing.assert_array_max_ulp(cosine, np.array([-4.687165924254628e-19]), 2)


@pytest.mark.parametrize("name", sorted(INTEGER_FORMULAS))
def test_integers_wrap_and_never_trap(name):
    operands = grid([0, 1, -1, 2, -2, 7, -5, 64, 2**53 + 1, 2**63 - 1, -(2**63)], name, INT64)
    np.testing.assert_array_equal(
        run(launch.native, name, operands), run(launch.numpy, name, operands)
    )


def test_an_integer_program_refuses_a_float_formula():
    with pytest.raises(ValueError, match="exp has no integer form"):
        single("exp", INT64, (None,))
