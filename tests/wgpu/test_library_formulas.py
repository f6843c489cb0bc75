"""The translated formulas and casts against the C that they come from."""

import numpy as np
import pytest
from support.launch import native
from support.wgsl import (
    DTYPES,
    check,
    check_formulas,
    differing,
    evaluate,
    flushing,
    formula_call,
    needs_unfused_cpu,
    on_cpu,
    samples,
)

from graph.engines.program import ARITIES, INTEGER_FORMULAS, single
from graph.verify.spacing import sweep_points

# Between them, these reach every function whose source differs from that for float32.
WIDE = "round sqrt cbrt power hypot remainder exp2 log erf sin arctan2 tanh".split()  # noqa: SIM905
UNARY = [name for name, arity in ARITIES.items() if arity == 1]
TINY = np.finfo(np.float32).tiny


@needs_unfused_cpu
@pytest.mark.parametrize(
    ("t", "names"),
    [("f32", list(ARITIES)), ("i64", sorted(INTEGER_FORMULAS)), *(("f64", [it]) for it in WIDE)],
    ids=["f32", "i64", *(f"f64 {it}" for it in WIDE)],
)
def test_formulas_have_the_bits_of_the_cpu(t, names):
    check_formulas(names, t)


@pytest.mark.parametrize("source", DTYPES)
def test_casts_have_the_bits_of_the_cpu(source):
    (x,) = samples(DTYPES[source], 1, 50_000)
    program = single(None, np.dtype(np.int64) if source == "bool" else x.dtype, (None,))
    expected = {}
    for target in DTYPES.keys() - {source}:
        out = expected[target, f"cast_{source}_to_{target}(a)"] = np.empty(len(x), DTYPES[target])
        native("map", [out], [x], [program])
    check(expected, x)


def is_subnormal(x):
    return (x != 0) & (np.abs(x) < TINY)


def test_a_flushing_driver_loses_subnormals_in_arithmetic_and_comparisons_only():
    a, b = np.float32([1e-40, 1e-20]), np.float32([1e30, 1e-20])
    expected = {
        ("f32", "formula_multiply_f32(a, b)"): np.float32([0, 0]),
        ("f32", "formula_greater_f32(a, 0.0)"): np.float32([0, 1]),
        ("f32", "formula_log_f32(a)"): np.float32([-np.inf, on_cpu("log", a.dtype, a)[1]]),
        ("f32", "formula_negative_f32(a)"): -a,
        ("f32", "formula_sqrt_f32(a)"): np.sqrt(a),
        ("f32", "formula_divide_f32(a, 3.0)"): a / 3,
        ("f64", "cast_f32_to_f64(a)"): a.astype(np.float64),
    }
    check(expected, a, b, edit=flushing)


@needs_unfused_cpu
@pytest.mark.slow
@np.errstate(all="ignore")
def test_flushing_changes_a_function_of_a_normal_number_only_where_its_result_is_tiny():
    x = sweep_points("float32", np.random.default_rng(0))
    x = x[~is_subnormal(x)]
    changed = set()
    for name, found in zip(
        UNARY, evaluate([formula_call(it, "f32") for it in UNARY], x, edit=flushing)
    ):
        kept = on_cpu(name, x.dtype, x)
        wrong = differing(found, kept)
        assert np.all(np.abs(kept[wrong]) < 1e-29), name
        assert np.all(np.abs(found - kept)[wrong] < 2e-36), name
        if np.any(wrong & ~is_subnormal(kept)):
            changed.add(name)
    assert changed == {"erf", "gelu", "mish", "silu"}


@needs_unfused_cpu
def test_unflushed_formulas_have_the_bits_of_the_cpu_on_a_flushing_driver():
    names = ["erf", "silu", "log", "exp", "remainder", "floor_divide", "cube_grad", "smooth_l1"]
    check_formulas(names, "f32", unflushed=True, edit=flushing)
    with pytest.raises(AssertionError, match="differ"):
        check_formulas(["erf"], "f32", edit=flushing)
