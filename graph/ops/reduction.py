"""Sums, means, extremes, variances, `any` and `all`, over any axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64, widened
from graph.engines.errors import GraphError
from graph.engines.modes import ReduceKind
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_bool, check_nonnegative
from graph.ops.common import axes_of, reduce
from graph.ops.view import broadcast_to

__all__ = ["all", "any", "max", "mean", "min", "sum", "var"]

Axis = int | Sequence[int] | None


class Reduction(Op):
    def __init__(self, axis: Axis, keepdims: bool) -> None:
        self.axis = tuple(axis) if isinstance(axis, list) else axis
        self.keepdims = check_bool(keepdims, f"{self.name}: keepdims")

    def layout(self, shape: Shape) -> tuple[tuple[int, ...], Shape, int]:
        """The axes, the result's shape with them kept, and how many values make one result."""
        axes = axes_of(self.axis, shape)
        kept = tuple([1 if axis in axes else n for axis, n in enumerate(shape)])
        return axes, kept, prod([shape[axis] for axis in axes])

    def reduced_shape(self, shape: Shape) -> Shape:
        axes, kept, _ = self.layout(shape)
        return kept if self.keepdims else tuple([n for i, n in enumerate(shape) if i not in axes])

    def check_has_values(self, shape: Shape) -> None:
        if self.layout(shape)[2] == 0:
            raise GraphError(f"shape {shape} has no values along axis {self.axis}")

    def infer(self, x: Tensor) -> Spec:
        return Spec(self.reduced_shape(x.shape), x.dtype)


def _as_numbers(ctx: Context, x: Tensor) -> Tensor:
    return ctx.cast(x, INT64) if x.dtype == BOOL else x


class Sum(Reduction):
    name = "sum"
    narrow = True

    def infer(self, x: Tensor) -> Spec:
        return Spec(super().infer(x).shape, INT64 if x.dtype == BOOL else x.dtype)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return reduce(ctx, _as_numbers(ctx, x), axes_of(self.axis, x.shape), ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        shape = ctx.inputs[0].shape
        return (ctx.reshape(grad, self.layout(shape)[1]).broadcast(shape),)

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        return (broadcast_to(grad.reshape(self.layout(x.shape)[1]), x.shape),)


class Mean(Reduction, Composite):
    name = "mean"
    floats = (0,)
    narrow = True

    def define(self, ctx: Context, x: Operand) -> Value:
        return x.sum(self.axis, self.keepdims) / self.layout(x.shape)[2]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        axes, _, count = self.layout(x.shape)
        return reduce(ctx, x, axes, ctx.spec.shape, divisor=count)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        shape = ctx.inputs[0].shape
        _, kept, count = self.layout(shape)
        share = ctx.map("divide", ctx.output(), grad, count)
        return (ctx.reshape(share, kept).broadcast(shape),)


class Max(Reduction):
    name, kind = "max", ReduceKind.MAX
    narrow = True

    def infer(self, x: Tensor) -> Spec:
        self.check_has_values(x.shape)
        return super().infer(x)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        axes, kept, _ = self.layout(x.shape)
        extreme = reduce(ctx, _as_numbers(ctx, x), axes, kept, self.kind)
        ctx.save(x, extreme)
        return ctx.reshape(ctx.cast(extreme, x.dtype), ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        x, extreme = ctx.saved
        axes, kept, _ = self.layout(x.shape)
        ties = ctx.map("equal", ctx.empty(x.shape, x.dtype), x, extreme)
        share = reduce(ctx, ties, axes, kept, dtype=widened(x.dtype))
        ctx.map("divide", share, ctx.reshape(grad, kept), share)
        return (ctx.map("multiply", ties, ties, share),)

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        axes, kept, _ = self.layout(x.shape)
        ties = (x == apply(self, x).reshape(kept)).astype(x.dtype)
        return (ties * (grad.reshape(kept) / ties.sum(axes, keepdims=True)),)


class Min(Max):
    name, kind = "min", ReduceKind.MIN


class Var(Reduction, Composite):
    name = "var"
    floats = (0,)

    def __init__(self, axis: Axis, keepdims: bool, ddof: float) -> None:
        super().__init__(axis, keepdims)
        self.ddof = check_nonnegative(ddof, "var: ddof")

    def degrees_of_freedom(self, count: int) -> float:
        return count - self.ddof if count > self.ddof else 0.0

    def define(self, ctx: Context, x: Operand) -> Value:
        axes, _, count = self.layout(x.shape)
        centered = x - x.mean(axes, keepdims=True)
        return (centered * centered).sum(axes, self.keepdims) / self.degrees_of_freedom(count)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        axes, kept, count = self.layout(x.shape)
        center = reduce(ctx, x, axes, kept, divisor=count)
        ctx.save(x, center)
        squares = ctx.map("subtract", ctx.empty(x.shape, x.dtype), x, center)
        ctx.map("multiply", squares, squares, squares)
        return reduce(ctx, squares, axes, ctx.spec.shape, divisor=self.degrees_of_freedom(count))

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        x, center = ctx.saved
        _, kept, count = self.layout(x.shape)
        slope = ctx.map("divide", ctx.output(), grad, self.degrees_of_freedom(count) / 2)
        dx = ctx.map("subtract", ctx.empty(x.shape, x.dtype), x, center)
        return (ctx.map("multiply", dx, dx, ctx.reshape(slope, kept)),)


class AnyTrue(Reduction, Composite):
    name = "any"
    differentiable = False

    def infer(self, x: Tensor) -> Spec:
        return Spec(self.reduced_shape(x.shape), BOOL)

    def define(self, ctx: Context, x: Operand) -> Value:
        return (x != 0).sum(self.axis, self.keepdims) != 0


class AllTrue(AnyTrue):
    name = "all"

    def define(self, ctx: Context, x: Operand) -> Value:
        return (x == 0).sum(self.axis, self.keepdims) == 0


def reduction_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5)))
    yield Sample(rng.normal(size=(3, 67)), axis=-1)
    yield Sample(rng.normal(size=(19, 11)), axis=0, keepdims=True)
    yield Sample(rng.normal(size=(3, 2, 5, 2)), axis=(0, -2))
    yield Sample(rng.normal(size=(2, 9, 3)), axis=1)
    yield Sample(rng.normal(size=(0, 3)), axis=1)


def reduction_twin(function: str, **fixed: Any) -> Any:
    def twin(torch: Any, x: Any, axis: Axis = None, keepdims: bool = False) -> Any:
        axes = tuple(range(x.ndim)) if axis is None else axis
        return getattr(torch, function)(x, dim=axes, keepdim=keepdims, **fixed)

    return twin


def _sum_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from reduction_samples(rng)
    yield Sample(rng.normal(size=(0, 3)), axis=0)
    yield Sample(rng.normal(size=()))
    yield Sample(rng.integers(2**58, size=(3, 5)), axis=0)
    yield Sample(rng.random((3, 5)) < 0.5, axis=1)


@register(_sum_samples, reduction_twin("sum"), tolerance="accumulating")
def sum(x: Any, axis: Axis = None, keepdims: bool = False) -> Value:
    """Integers and booleans sum to int64."""
    return apply(Sum(axis, keepdims), x)


@register(reduction_samples, reduction_twin("mean"), tolerance="accumulating")
def mean(x: Any, axis: Axis = None, keepdims: bool = False) -> Value:
    return apply(Mean(axis, keepdims), x)


def _extreme_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from reduction_samples(rng)
    yield Sample(rng.integers(-(2**62), 2**62, size=(3, 5)), axis=0)
    yield Sample(rng.random((7, 2)) < 0.5, axis=1)


@register(_extreme_samples, reduction_twin("amax"))
def max(x: Any, axis: Axis = None, keepdims: bool = False) -> Value:
    """Ties share the gradient evenly, and NaN propagates."""
    return apply(Max(axis, keepdims), x)


@register(_extreme_samples, reduction_twin("amin"))
def min(x: Any, axis: Axis = None, keepdims: bool = False) -> Value:
    """Ties share the gradient evenly, and NaN propagates."""
    return apply(Min(axis, keepdims), x)


def _var_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from reduction_samples(rng)
    yield Sample(rng.normal(size=(3, 5)), axis=1, ddof=1)


def _var_twin(torch: Any, x: Any, ddof: float = 0, **options: Any) -> Any:
    # PyTorch's var warns on an empty input, and its sum has the same empty result.
    if not x.numel():
        return reduction_twin("sum")(torch, x, **options)
    return reduction_twin("var", correction=ddof)(torch, x, **options)


@register(_var_samples, _var_twin, tolerance="accumulating")
def var(x: Any, axis: Axis = None, keepdims: bool = False, *, ddof: float = 0) -> Value:
    """The squared deviations from the mean, summed and divided by their number less `ddof`."""
    return apply(Var(axis, keepdims, ddof), x)


def _truth_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.random((19, 2)) < 0.5, axis=-1)
    yield Sample(rng.integers(-1, 2, (2, 9, 1)), axis=(0, -1), keepdims=True)
    yield Sample(rng.normal(size=(3, 5)))
    yield Sample(np.zeros((3, 0), bool), axis=1)
    yield Sample(np.array(False))


@register(_truth_samples, reduction_twin("any"))
def any(x: Any, axis: Axis = None, keepdims: bool = False) -> Value:
    """Whether some value is not zero. It is false of no values."""
    return apply(AnyTrue(axis, keepdims), x)


@register(_truth_samples, reduction_twin("all"))
def all(x: Any, axis: Axis = None, keepdims: bool = False) -> Value:
    """Whether no value is zero. It is true of no values."""
    return apply(AllTrue(axis, keepdims), x)
