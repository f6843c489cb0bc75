"""Ops whose every element is taken from one of their operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import nan
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import BOOL
from graph.engines.errors import GraphError
from graph.engines.tensor import Tensor
from graph.ops.elementwise import Elementwise, binary
from graph.ops.samples import NONZERO, binary_samples, booleans, fractions, integers

__all__ = ["clip", "maximum", "minimum", "where"]

KEEPS_NAN = "NaN propagates through the gradient."
_UNTIED = binary_samples(fractions(0.1, 0.4), fractions(0.6, 0.9), exact=integers(-9, 9))


def keep_nan(grad: Value, *operands: Value) -> Value:
    """`grad`, with NaN wherever an operand is NaN."""
    for x in operands:
        grad = where(x != x, nan, grad)
    return grad


def gate(grad: Value, is_open: Value, *operands: Value) -> Value:
    """`grad` where open and zero elsewhere, but NaN wherever `grad` or an operand is NaN."""
    return keep_nan(where(is_open, grad, 0), grad, *operands)


def _maximum_grad(g: Value, a: Value, b: Value) -> Value:
    return gate(where(a == b, g / 2, g), a >= b, a, b)


maximum = binary(
    Elementwise(
        "maximum",
        a=("maximum_grad(g, a, b)", _maximum_grad),
        b=("maximum_grad(g, b, a)", _maximum_grad),
    ),
    _UNTIED,
    doc="The larger of each pair. A tie shares the gradient.",
    differs=KEEPS_NAN,
)
minimum = binary(
    Elementwise(
        "minimum",
        a=("maximum_grad(g, b, a)", _maximum_grad),
        b=("maximum_grad(g, a, b)", _maximum_grad),
    ),
    _UNTIED,
    doc="The smaller of each pair. A tie shares the gradient.",
    differs=KEEPS_NAN,
)


class Where(Elementwise):
    def result_type(self, operands: Sequence[Any]) -> np.dtype:
        return super().result_type(operands[1:])

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        condition, a, b = operands
        # The condition is cast first, since integer branches would truncate 0.5 to false.
        truth = ctx.cast(condition, BOOL) if isinstance(condition, Tensor) else bool(condition)
        return super().forward(ctx, truth, a, b)


_WHERE = Where("where", condition=None, a="where(condition, g, 0)", b="where(condition, 0, g)")


def _where_samples(rng: np.random.Generator) -> Iterator[Sample]:
    for shapes in (((3, 7),) * 3, ((5, 1), (19,), ()), ((0, 3), (3,), (1, 1))):
        yield Sample(booleans(rng, shapes[0]), NONZERO(rng, shapes[1]), NONZERO(rng, shapes[2]))
    yield Sample(booleans(rng, (7,)), NONZERO(rng, (2, 7)), -1.5)
    yield Sample(booleans(rng, (7,)), 3, integers(-9, 9)(rng, (7,)))


@register(_where_samples, lambda torch, condition, a, b: torch.where(condition, a, b))
def where(condition: Any, a: Any, b: Any) -> Value:
    """`a` where the condition holds, else `b`."""
    return apply(_WHERE, condition, a, b)


def _clip_grad(g: Value, x: Value, low: Any, high: Any) -> Value:
    return gate(g, (x >= low) & (x <= high), x)


def _clip_grad_low(g: Value, x: Value, low: Value, high: Any) -> Value:
    return gate(g, (x < low) & (low < high), x)


def _clip_grad_high(g: Value, x: Value, low: Any, high: Value) -> Value:
    return gate(g, (x > high) | (high < low), x)


_CLIP = Elementwise(
    "clip",
    x=("clip_grad(g, x, low, high)", _clip_grad),
    low=("clip_grad_low(g, x, low, high)", _clip_grad_low),
    high=("clip_grad_high(g, x, low, high)", _clip_grad_high),
)
_CLIP_BELOW = Elementwise(
    "clip",
    "maximum(x, low)",
    x=("clip_grad(g, x, low, inf)", _clip_grad),
    low=("clip_grad_low(g, x, low, inf)", _clip_grad_low),
)
_CLIP_ABOVE = Elementwise(
    "clip",
    "minimum(x, high)",
    x=("clip_grad(g, x, -inf, high)", _clip_grad),
    high=("clip_grad_high(g, x, -inf, high)", _clip_grad_high),
)


def _clip_samples(rng: np.random.Generator) -> Iterator[Sample]:
    x, low, high = fractions(0.1, 0.3), fractions(0.4, 0.6), fractions(0.7, 0.9)
    yield Sample(x(rng, (3, 7)), -1.5, 0.75)
    yield Sample(x(rng, (2, 19)), low(rng, (19,)), high(rng, (2, 1)))
    yield Sample(x(rng, (3, 7)), min=low(rng, (7,)))
    yield Sample(x(rng, (3, 7)), max=high(rng, (7,)))
    yield Sample(x(rng, (0, 3)), -1.0, 1.0)
    yield Sample(integers(-9, 9)(rng, (11,)), -2, 3)


@register(
    _clip_samples, lambda torch, *args, **bounds: torch.clip(*args, **bounds), differs=KEEPS_NAN
)
def clip(x: Any, min: Any = None, max: Any = None) -> Value:
    """`x`, held between the bounds. At a bound the gradient goes to `x`."""
    if min is None and max is None:
        raise GraphError("clip: give min, max or both")
    if max is None:
        return apply(_CLIP_BELOW, x, min)
    return apply(_CLIP_ABOVE, x, max) if min is None else apply(_CLIP, x, min, max)
