"""Softmax and its logarithms."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import inf, prod
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.modes import SoftmaxKind
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.common import axes_of, axis_of, flattened
from graph.ops.exponential import exp, log
from graph.ops.reduction import Axis, Reduction, reduction_samples, reduction_twin
from graph.ops.selection import where
from graph.ops.view import stop_gradient

__all__ = ["log_softmax", "logsumexp", "softmax"]


class _Rows:
    """Takes tensors of one shape to contiguous rows that run along some of its axes, and back."""

    def __init__(self, shape: Shape, axes: tuple[int, ...]) -> None:
        others = [axis for axis in range(len(shape)) if axis not in axes]
        self.order = (*others, *axes)
        self.inverse = sorted(range(len(shape)), key=self.order.__getitem__)
        self.permuted = tuple(shape[axis] for axis in self.order)
        self.shape = prod(self.permuted[: len(others)]), prod(self.permuted[len(others) :])

    def of(self, ctx: Context, x: Tensor) -> Tensor:
        return ctx.reshape(ctx.contiguous(x.permute(self.order)), self.shape)

    def restore(self, ctx: Context, rows: Tensor) -> Tensor:
        return ctx.reshape(rows, self.permuted).permute(self.inverse)


_rows = lru_cache(maxsize=256)(_Rows)


def _largest(x: Operand, axes: tuple[int, ...]) -> Value:
    """What to subtract so that exp cannot overflow. The result does not depend on it."""
    # An empty x has no maximum, and its sum has the same shape.
    return stop_gradient(x.max(axes, keepdims=True) if x.size else x.sum(axes, keepdims=True))


class Softmax(Composite):
    name, kind = "softmax", SoftmaxKind.PLAIN
    floats = (0,)
    narrow = True
    kernels = ("softmax", "softmax_grad")

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def rows(self, shape: Shape) -> _Rows:
        return _rows(shape, (axis_of(self.axis, shape),))

    def infer(self, x: Tensor) -> Spec:
        axis_of(self.axis, x.shape)
        return x.spec

    def define(self, ctx: Context, x: Operand) -> Value:
        terms = exp(x - _largest(x, (self.axis,)))
        return terms / terms.sum(self.axis, keepdims=True)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        rows = self.rows(x.shape)
        x, y = rows.of(ctx, x), ctx.empty(rows.shape, x.dtype)
        ctx.launch("softmax", (y,), (x,), (self.kind,))
        ctx.save(y)
        return rows.restore(ctx, y)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        rows = self.rows(grad.shape)
        grad, dx = rows.of(ctx, grad), ctx.empty(rows.shape, grad.dtype)
        ctx.launch("softmax_grad", (dx,), (grad, *ctx.saved), (self.kind,))
        return (rows.restore(ctx, dx),)


class LogSoftmax(Softmax):
    name, kind = "log_softmax", SoftmaxKind.LOG

    def define(self, ctx: Context, x: Operand) -> Value:
        shifted = x - _largest(x, (self.axis,))
        return shifted - log(exp(shifted).sum(self.axis, keepdims=True))


class LogSumExp(Reduction, Composite):
    name = "logsumexp"
    floats = (0,)
    narrow = True
    kernels = ("softmax", "softmax_grad")

    def rows(self, shape: Shape) -> _Rows:
        return _rows(shape, axes_of(self.axis, shape))

    def define(self, ctx: Context, x: Operand) -> Value:
        axes = axes_of(self.axis, x.shape)
        shift = _largest(x, axes)
        shift = where(abs(shift) == inf, 0, shift)
        total = exp(x - shift).sum(axes, keepdims=True)
        # Where every value is -inf the logarithm must not see the zero, or the gradient is NaN.
        y = where(total == 0, -inf, shift + log(where(total == 0, 1, total)))
        return y.reshape(self.reduced_shape(x.shape))

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        x = self.rows(x.shape).of(ctx, x)
        y = ctx.empty(x.shape[:1], x.dtype)
        ctx.launch("softmax", (y,), (x,), (SoftmaxKind.LOGSUMEXP,))
        ctx.save(x)
        return ctx.reshape(y, ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        (x,) = ctx.saved
        dx = ctx.empty(x.shape, x.dtype)
        ctx.launch("softmax_grad", (dx,), (flattened(ctx, grad), x), (SoftmaxKind.LOGSUMEXP,))
        return (self.rows(ctx.inputs[0].shape).restore(ctx, dx),)


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(3 * rng.normal(size=(3, 19)))
    yield Sample(rng.normal(size=(5, 2, 3)), axis=0)
    yield Sample(rng.normal(size=(2, 1)))
    yield Sample(rng.normal(size=(0, 3)))
    yield Sample(rng.normal(size=(3, 0)))


@register(_samples, lambda torch, x, axis=-1: x.softmax(axis), tolerance="accumulating")
def softmax(x: Any, axis: int = -1) -> Value:
    return apply(Softmax(axis), x)


@register(_samples, lambda torch, x, axis=-1: x.log_softmax(axis), tolerance="accumulating")
def log_softmax(x: Any, axis: int = -1) -> Value:
    return apply(LogSoftmax(axis), x)


@register(
    reduction_samples,
    reduction_twin("logsumexp"),
    tolerance="accumulating",
    differs="Where every value is -inf, the gradient is 0 and not NaN.",
)
def logsumexp(x: Any, axis: Axis = None, keepdims: bool = False) -> Value:
    """log(sum(exp(x))), without overflow."""
    return apply(LogSumExp(axis, keepdims), x)
