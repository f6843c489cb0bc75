"""Powers and roots."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.leaves import apply, unboxed
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.ops.elementwise import Elementwise, binary, unary
from graph.ops.samples import NONZERO, POSITIVE, between, binary_samples, integers, on_tensors

__all__ = ["cbrt", "hypot", "power", "rsqrt", "sqrt", "square"]

square = unary(Elementwise("square", x="square_grad(g, x)"))
sqrt = unary(Elementwise("sqrt", x="sqrt_grad(g, y)"), POSITIVE)
rsqrt = unary(Elementwise("rsqrt", x="rsqrt_grad(g, y)"), POSITIVE, "`1 / sqrt(x)`.")
cbrt = unary(
    Elementwise("cbrt", x="cbrt_grad(g, x, y)"), twin=lambda torch, x: x.sign() * x.abs() ** (1 / 3)
)
hypot = binary(
    Elementwise("hypot", a="hypot_grad(g, a, y)", b="hypot_grad(g, b, y)"),
    differs="The gradient at the origin is zero.",
)

_POWER = Elementwise("power", a="power_grad_a(g, a, b)", b="power_grad_b(g, a, b, y)")
# Common exponents, at a fraction of the cost. `b` still has its say in the dtype.
_FIXED_POWERS = {
    2: Elementwise("power", "square(a)", a="square_grad(g, a)", b=None),
    3: Elementwise("power", "cube(a)", a="cube_grad(g, a)", b=None),
    0.5: Elementwise("power", "sqrt(a)", a="sqrt_grad(g, y)", b=None),
    -0.5: Elementwise("power", "rsqrt(a)", a="rsqrt_grad(g, y)", b=None),
    -1: Elementwise("power", "reciprocal(a)", a="reciprocal_grad(g, y)", b=None),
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
