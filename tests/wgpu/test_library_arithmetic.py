"""The hand-written base library against NumPy, bit for bit."""

import numpy as np
import pytest
from support.wgsl import DTYPES, bits_of, check, flushing, samples

COUNT = 200_000


def off_by(ulps):
    """A driver whose reciprocals and roots are that far from the right ones."""

    def edit(source):
        for estimate in ("1.0 / x", "sqrt(x)"):
            assert source.count(f"return {estimate};") == 1
            moved = f"bitcast<f32>(bitcast<i32>({estimate}) + {ulps})"
            source = source.replace(f"return {estimate};", f"return {moved};")
        return source

    return edit


def float_pairs(dtype):
    """In a third of them b is near a or -a, so that sums cancel and quotients are near 1."""
    a, b = samples(dtype, 2, COUNT)
    rng, bits = np.random.default_rng(0), bits_of(a)
    noise = bits_of(b) >> rng.integers(6, 8 * a.itemsize, len(a), bits.dtype)
    near = np.copysign((bits ^ noise).view(dtype), b)
    return np.concatenate([a, a[::2]]), np.concatenate([b, near[::2]])


@pytest.mark.parametrize(
    ("t", "options"),
    [("f32", {}), ("f32", {"unflushed": True, "edit": flushing}), ("f64", {"edit": flushing})],
    ids=["f32", "f32 unflushed", "f64"],
)
@np.errstate(all="ignore")
def test_sums_products_and_comparisons_are_those_of_ieee_754(t, options):
    a, b = float_pairs(DTYPES[t])
    expected = {
        (t, f"{t}_add(a, b)"): a + b,
        (t, f"{t}_subtract(a, b)"): a - b,
        (t, f"{t}_multiply(a, b)"): a * b,
        ("bool", f"{t}_equal(a, b)"): a == b,
        ("bool", f"{t}_less(a, b)"): a < b,
        ("bool", f"{t}_less_equal(a, b)"): a <= b,
    }
    check(expected, a, b, **options)


@pytest.mark.parametrize("ulps", [0, -5, 5])
@pytest.mark.parametrize("t", ["f32", "f64"])
@np.errstate(all="ignore")
def test_quotients_and_roots_are_correctly_rounded_on_the_least_accurate_driver(t, ulps):
    a, b = float_pairs(DTYPES[t])
    a, b = np.concatenate([a, a * b, b * b]), np.tile(b, 3)  # with exact ones, and near misses
    expected = {(t, f"{t}_divide(a, b)"): a / b, (t, f"{t}_sqrt(a)"): np.sqrt(a)}
    check(expected, a, b, edit=off_by(ulps))


@np.errstate(all="ignore")
def test_a_driver_cannot_simplify_float32_arithmetic():
    (a,) = samples(np.float32, 1)
    rounder = np.float32(3 * 2**22)
    expected = {
        # Loops come first, since one that depended on `opaque_zero` would give its value away.
        ("bool", "is_nan(pk_sin(a, 1))"): ~np.isfinite(a),
        ("f32", f"f32_subtract(f32_add(a, {rounder}), {rounder})"): (a + rounder) - rounder,
        ("f32", "f32_subtract(a, a)"): a - a,
        ("f32", "f32_divide(a, a)"): a / a,
        ("f32", "f32_multiply(a, 0.0)"): a * 0,
        ("f32", "f32_add(a, 0.0)"): a + 0,
        ("f32", "f32_multiply(f32_multiply(opaque(a), 3.0), 0.1)"): a * 3 * np.float32(0.1),
        ("f32", "infinity()"): np.full_like(a, np.inf),
        ("f32", "nan()"): np.full_like(a, np.nan),
        ("bool", "f32_equal(a, a)"): a == a,
        ("bool", "is_nan(a)"): np.isnan(a),
    }
    check(expected, a)


@np.errstate(all="ignore")
def test_int64_is_that_of_c():
    a, b = samples(np.int64, 2, COUNT)
    b[b == 0] = 7
    x, y, places = bits_of(a), bits_of(b), b & 63
    expected = {
        ("i64", "i64_add(a, b)"): a + b,
        ("i64", "i64_subtract(a, b)"): a - b,
        ("i64", "i64_multiply(a, b)"): a * b,
        ("i64", "i64_divide(a, b)"): (a - np.fmod(a, b)) // b,
        ("i64", "i64_remainder(a, b)"): np.fmod(a, b),
        ("i64", "u64_divide(a, b)"): x // y,
        ("i64", "u64_remainder(a, b)"): x % y,
        ("i64", "i64_shift_left(a, b.x & 63u)"): a << places,
        ("i64", "i64_shift_right(a, b.x & 63u)"): a >> places,
        ("i64", "u64_shift_right(a, b.x & 63u)"): x >> bits_of(places),
        ("i64", "i64_from_i32(i32(a.x))"): a.astype(np.int32).astype(np.int64),
        ("bool", "i64_less(a, b)"): a < b,
        ("bool", "u64_less(a, b)"): x < y,
        ("f32", "f32_from_u64(a)"): x.astype(np.float32),
        ("f64", "f64_from_u64(a)"): x.astype(np.float64),
    }
    check(expected, a, b)
