"""Running sums and products along an axis.

The gradient of a running product is a running sum with weights, and so is the gradient of that.
Nothing is divided, so a zero among the factors needs no special case, at any order.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.expansion import Operand, evaluate, full
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64
from graph.engines.modes import CumulateKind
from graph.engines.tensor import Spec, Tensor
from graph.ops.common import along_axis, axis_of, resized, three_axes
from graph.ops.concatenation import concatenate
from graph.ops.samples import either_sign

__all__ = ["cumprod", "cumsum"]


def _part(x: Value, axis: int, start: int | None, stop: int | None) -> Value:
    return x[(slice(None),) * axis + (slice(start, stop),)]


class Cumulative(Op):
    kind: int

    def __init__(self, axis: int, reverse: bool = False) -> None:
        self.axis, self.reverse = axis, reverse

    def infer(self, x: Tensor, weights: Tensor | None = None) -> Spec:
        axis_of(self.axis, x.shape)
        return Spec(x.shape, INT64 if x.dtype == BOOL else x.dtype)

    def forward(self, ctx: Context, x: Tensor, weights: Tensor | None = None) -> Tensor:
        axis = axis_of(self.axis, x.shape)
        lines = three_axes(ctx, ctx.cast(x, ctx.spec.dtype), axis)
        links = None if weights is None else three_axes(ctx, weights, axis)
        out = ctx.empty(lines.shape, lines.dtype)
        ctx.launch("cumulate", (out,), (lines, links), (self.kind, self.reverse))
        return ctx.reshape(out, x.shape)


class CumSum(Cumulative):
    """With weights, which are one shorter than x along the axis, y[j] = x[j] + weights[j - 1] *
    y[j - 1]. Weights occur only in gradient rules, so `backward` need not handle them."""

    name, kind = "cumsum", CumulateKind.SUM

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (CumSum(self.axis, not self.reverse).forward(ctx, grad),)

    def vjp(self, ctx: Context, grad: Operand, x: Operand, *weights: Operand) -> tuple[Value, ...]:
        axis = axis_of(self.axis, x.shape)
        dx = apply(CumSum(axis, not self.reverse), grad, *weights)
        if not weights:
            return (dx,)
        y = apply(self, x, *weights)
        earlier, later = (dx, y) if self.reverse else (y, dx)
        return dx, _part(earlier, axis, None, -1) * _part(later, axis, 1, None)


class CumProd(Cumulative):
    name, kind = "cumprod", CumulateKind.PRODUCT

    def forward(self, ctx: Context, x: Tensor, weights: Tensor | None = None) -> Tensor:
        ctx.save(x)
        return super().forward(ctx, x)

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor]:
        return evaluate(ctx, self.vjp(ctx, Operand(grad), Operand(*ctx.saved)))

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        axis = axis_of(self.axis, x.shape)
        one = full(resized(x.shape, axis, min(x.shape[axis], 1)), x.dtype, 1)
        before = concatenate([one, apply(self, _part(x, axis, None, -1))], axis)
        after = apply(CumSum(axis, reverse=True), grad, _part(x, axis, 1, None))
        return (before * after,)


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    near_one = either_sign(0.7, 1.3)
    yield Sample(near_one(rng, (3, 19)), -1)
    yield Sample(near_one(rng, (2, 5, 3)), axis=1)
    yield Sample(near_one(rng, (3, 2)))
    yield Sample(near_one(rng, (3, 1)), 1)
    yield Sample(near_one(rng, (3, 0)), 1)
    yield Sample(near_one(rng, ()))
    yield Sample(np.array([[0, 2, 3, 0.5], [2, 0, -3, 0], [1.5, 2, 0, 0]]), 1)
    yield Sample(rng.integers(-(2**20), 2**20, (3, 5)), 0)
    yield Sample(rng.random((3, 5)) < 0.7, 1)


def _twin(name: str) -> Any:
    def twin(torch: Any, x: Any, axis: int | None = None) -> Any:
        return getattr(torch, name)(*((x.flatten(), 0) if axis is None else (x, axis)))

    return twin


@register(_samples, _twin("cumsum"), tolerance="accumulating")
def cumsum(x: Any, axis: int | None = None) -> Value:
    """Running sums along an axis, or of the flattened array. Integers and booleans give int64."""
    x, axis = along_axis("cumsum", x, axis)
    return apply(CumSum(axis), x)


@register(_samples, _twin("cumprod"), tolerance="accumulating")
def cumprod(x: Any, axis: int | None = None) -> Value:
    """As `cumsum`, with products. Its gradients are exact where x has zeros."""
    x, axis = along_axis("cumprod", x, axis)
    return apply(CumProd(axis), x)
