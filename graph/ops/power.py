"""Powers and roots."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.leaves import apply, unboxed
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.ops.elementwise import Elementwise, binary, unary
from graph.ops.exponential import log
from graph.ops.samples import NONZERO, POSITIVE, between, binary_samples, integers, on_tensors
from graph.ops.selection import where

__all__ = ["cbrt", "hypot", "power", "rsqrt", "sqrt", "square"]


def _square_grad(g: Value, x: Value) -> Value:
    return g * (2 * x)


def _sqrt_grad(g: Value, y: Value) -> Value:
    return g / (2 * y)


def _rsqrt_grad(g: Value, y: Value) -> Value:
    return g * (y / -2 * y * y)


def _hypot_grad(g: Value, x: Value, y: Value) -> Value:
    return g * (x / where(y == 0, 1, y))


def _power_grad_a(g: Value, a: Value, b: Value) -> Value:
    # a ** 0 is constant, so at a = 0 the slope must not be 0 * inf.
    return g * (b * a ** where((a == 0) & (b == 0), 0, b - 1))


def _power_grad_b(g: Value, a: Value, b: Value, y: Value) -> Value:
    return g * (y * log(where((a == 0) & (b >= 0), 1, a)))


square = unary(Elementwise("square", x=("square_grad(g, x)", _square_grad)))
sqrt = unary(Elementwise("sqrt", x=("sqrt_grad(g, y)", _sqrt_grad)), POSITIVE)
rsqrt = unary(Elementwise("rsqrt", x=("rsqrt_grad(g, y)", _rsqrt_grad)), POSITIVE, "`1 / sqrt(x)`.")
cbrt = unary(
    Elementwise("cbrt", x=("cbrt_grad(g, x, y)", lambda g, x, y: g / (3 * (y * y)))),
    twin=lambda torch, x: x.sign() * x.abs() ** (1 / 3),
)
hypot = binary(
    Elementwise(
        "hypot", a=("hypot_grad(g, a, y)", _hypot_grad), b=("hypot_grad(g, b, y)", _hypot_grad)
    ),
    differs="The gradient at the origin is zero.",
)

_POWER = Elementwise(
    "power",
    a=("power_grad_a(g, a, b)", _power_grad_a),
    b=("power_grad_b(g, a, b, y)", _power_grad_b),
)
# Common exponents have cheaper formulas. `b` stays an operand, since it affects the dtype.
_FIXED_POWERS = {
    2: Elementwise("power", "square(a)", a=("square_grad(g, a)", _square_grad), b=None),
    3: Elementwise(
        "power", "cube(a)", a=("cube_grad(g, a)", lambda g, a: g * (3 * (a * a))), b=None
    ),
    0.5: Elementwise("power", "sqrt(a)", a=("sqrt_grad(g, y)", _sqrt_grad), b=None),
    -0.5: Elementwise("power", "rsqrt(a)", a=("rsqrt_grad(g, y)", _rsqrt_grad), b=None),
    -1: Elementwise(
        "power", "reciprocal(a)", a=("reciprocal_grad(g, y)", lambda g, y: -g * (y * y)), b=None
    ),
}


def _power_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from binary_samples(between(0.5, 2), NONZERO, exact=integers(0, 5))(rng)
    for exponent in (2, 3, 5, 0, -1, -2):
        yield Sample(NONZERO(rng, (7,)), exponent)
    for root in (0.5, -0.5):
        yield Sample(POSITIVE(rng, (7,)), root)


@register(_power_samples, on_tensors("pow"))
def power(a: Any, b: Any) -> Value:
    """`a ** b`. A negative number as the exponent gives a float, even for an integer `a`."""
    b = unboxed(b)
    if not isinstance(b, int | float):
        return apply(_POWER, a, b)
    return apply(_FIXED_POWERS.get(b, _POWER), a, float(b) if -(2**63) <= b < 0 else b)
