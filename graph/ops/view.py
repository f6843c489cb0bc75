"""Ops that only change how a buffer is seen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.ops.arguments import as_sizes, check_int
from graph.ops.common import axes_of, axis_of, broadcast_shapes, sum_to, unbroadcast

__all__ = [
    "broadcast_to",
    "expand_dims",
    "flatten",
    "reshape",
    "squeeze",
    "stop_gradient",
    "swapaxes",
    "transpose",
]


class Sized(Op):
    """An op on one tensor whose other operands are sizes, which may be symbolic."""

    numbers, tensors = True, (0,)
    narrow = True

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def sizes(self, operands: Sequence[Any]) -> list[int]:
        return [check_int(size, "a size") for size in operands[1:]]


class Reshape(Sized):
    name = "reshape"

    def infer(self, *operands: Any) -> Spec:
        x, sizes = operands[0], self.sizes(operands)
        asked = tuple(sizes)
        known = prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and known > 0:
            sizes[sizes.index(-1)] = x.size // known
        if min(sizes, default=0) < 0 or prod(sizes) != x.size:
            raise GraphError(f"cannot give shape {x.shape} the shape {asked}")
        return Spec(tuple(sizes), x.dtype)

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        return ctx.reshape(operands[0], ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (ctx.reshape(grad, ctx.inputs[0].shape),)

    def vjp(self, ctx: Context, grad: Operand, *operands: Any) -> tuple[Value]:
        return (grad.reshape(operands[0].shape),)


def _reshape_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5, 2)), (5, -1))
    yield Sample(rng.normal(size=(3, 5, 2)), (-1, 10))
    yield Sample(rng.normal(size=(1, 1)), ())
    yield Sample(rng.normal(size=(0, 6)), (3, 0, 2))


@register(_reshape_samples, lambda torch, x, shape: x.reshape(shape))
def reshape(x: Any, shape: Any) -> Value:
    """Sizes may be symbolic, and one may be -1."""
    return apply(Reshape(), x, *as_sizes(shape, "reshape: shape"))


class Flatten(Reshape):
    name = "flatten"

    def __init__(self, start_dim: int, end_dim: int) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def infer(self, *operands: Any) -> Spec:
        shape = operands[0].shape
        if not shape and {self.start_dim, self.end_dim} <= {0, -1}:
            shape = (1,)
        start, stop = axis_of(self.start_dim, shape), axis_of(self.end_dim, shape) + 1
        if start >= stop:
            raise GraphError(
                f"start_dim {self.start_dim} comes after end_dim {self.end_dim}, in shape {shape}"
            )
        return Spec((*shape[:start], prod(shape[start:stop]), *shape[stop:]), operands[0].dtype)


def _flatten_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5, 2)), 1)
    yield Sample(rng.normal(size=(2, 3, 2)), end_dim=-2)
    yield Sample(rng.normal(size=()))
    yield Sample(rng.normal(size=(0, 3, 2)), 1)


@register(_flatten_samples, lambda torch, x, *args, **options: x.flatten(*args, **options))
def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Value:
    """Joins the axes from `start_dim` to `end_dim`, both included, as PyTorch's does."""
    ends = check_int(start_dim, "flatten: start_dim"), check_int(end_dim, "flatten: end_dim")
    return apply(Flatten(*ends), x)


class Squeeze(Reshape):
    name = "squeeze"

    def __init__(self, axis: Any) -> None:
        self.axis = axis

    def infer(self, *operands: Any) -> Spec:
        shape = operands[0].shape
        axes = axes_of(self.axis, shape)
        if self.axis is not None and any(shape[axis] != 1 for axis in axes):
            raise GraphError(f"axis {self.axis} of shape {shape} must have size 1")
        kept = [n for axis, n in enumerate(shape) if n != 1 or axis not in axes]
        return Spec(tuple(kept), operands[0].dtype)


def _squeeze_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 1, 5, 1)), -1)
    yield Sample(rng.normal(size=(1, 3, 1)))
    yield Sample(rng.normal(size=(0, 1, 1)), axis=(1, 2))


@register(
    _squeeze_samples,
    lambda torch, x, axis=None: x.squeeze() if axis is None else x.squeeze(axis),
    differs="An axis that is named must have size 1, as in NumPy.",
)
def squeeze(x: Any, axis: int | Sequence[int] | None = None) -> Value:
    """Drops axes of size 1: these, or all of them."""
    return apply(Squeeze(axis), x)


class ExpandDims(Reshape):
    name = "expand_dims"

    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = axes

    def infer(self, *operands: Any) -> Spec:
        x = operands[0]
        rank, sizes = x.ndim + len(self.axes), iter(x.shape)
        added = {axis % rank for axis in self.axes if -rank <= axis < rank}
        if len(added) < len(self.axes):
            raise GraphError(
                f"each axis of {self.axes} must be another of the {rank} axes that shape "
                f"{x.shape} then has"
            )
        return Spec(tuple([1 if axis in added else next(sizes) for axis in range(rank)]), x.dtype)


def _expand_dims_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5)), -1)
    yield Sample(rng.normal(size=3), axis=(2, 0))
    yield Sample(rng.normal(size=(0, 3)), 1)


@register(
    _expand_dims_samples,
    lambda torch, x, axis: x.reshape(np.expand_dims(np.empty(x.shape), axis).shape),
)
def expand_dims(x: Any, axis: int | Sequence[int]) -> Value:
    """Adds axes of size 1, at these places of the result."""
    axes = [check_int(one, "expand_dims: an axis") for one in as_sizes(axis, "expand_dims: axis")]
    return apply(ExpandDims(tuple(axes)), x)


class Transpose(Op):
    name = "transpose"
    narrow = True

    def __init__(self, axes: Sequence[int] | None) -> None:
        self.axes = axes

    def order(self, shape: tuple[int, ...]) -> list[int]:
        if self.axes is None:
            return list(reversed(range(len(shape))))
        order = [axis_of(axis, shape) for axis in self.axes]
        if sorted(order) != list(range(len(shape))):
            hint = ": to exchange two, use ops.swapaxes" if len(order) == 2 < len(shape) else ""
            raise GraphError(f"axes {self.axes} are not a permutation for shape {shape}{hint}")
        return order

    def infer(self, x: Tensor) -> Spec:
        return x.permute(self.order(x.shape)).spec

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x.permute(self.order(x.shape))

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (grad.permute(self._inverse(grad.shape)),)

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        return (transpose(grad, self._inverse(grad.shape)),)

    def _inverse(self, shape: tuple[int, ...]) -> list[int]:
        order = self.order(shape)
        return sorted(range(len(order)), key=order.__getitem__)


def _transpose_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5, 2)), (1, -1, 0))
    yield Sample(rng.normal(size=(3, 5, 2)), (0, 2, 1))
    yield Sample(rng.normal(size=(7, 3)))
    yield Sample(rng.normal(size=(0, 3)))


@register(_transpose_samples, lambda torch, x, axes=None: x.permute(axes or [*range(x.ndim)][::-1]))
def transpose(x: Any, axes: Sequence[int] | None = None) -> Value:
    """Permutes the axes, as NumPy's does: with no `axes` it reverses them."""
    return apply(Transpose(None if axes is None else as_sizes(axes, "transpose: axes")), x)


class SwapAxes(Transpose):
    name = "swapaxes"

    def order(self, shape: tuple[int, ...]) -> list[int]:
        first, second = (axis_of(axis, shape) for axis in self.axes or ())
        order = list(range(len(shape)))
        order[first], order[second] = second, first
        return order


def _swapaxes_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5, 2)), -1, -2)
    yield Sample(rng.normal(size=(0, 3)), 0, 1)


@register(_swapaxes_samples, lambda torch, x, axis1, axis2: x.swapaxes(axis1, axis2))
def swapaxes(x: Any, axis1: int, axis2: int) -> Value:
    return apply(SwapAxes((axis1, axis2)), x)


class BroadcastTo(Sized):
    name = "broadcast_to"

    def infer(self, *operands: Any) -> Spec:
        x, shape = operands[0], tuple(self.sizes(operands))
        if broadcast_shapes(x.shape, shape) != shape:
            raise GraphError(f"shape {x.shape} does not broadcast to {shape}")
        return Spec(shape, x.dtype)

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        return operands[0].broadcast(ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (unbroadcast(ctx, grad, ctx.inputs[0].shape),)

    def vjp(self, ctx: Context, grad: Operand, *operands: Any) -> tuple[Value]:
        return (sum_to(grad, grad.shape, operands[0].shape),)


def _broadcast_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(5, 1)), (3, 5, 7))
    yield Sample(rng.normal(size=(1, 3)), (0, 3))


@register(
    _broadcast_samples,
    lambda torch, x, shape: x.expand(shape),
    tolerance="accumulating",
    mixes_rows="The shape of the result is an argument.",
)
def broadcast_to(x: Any, shape: Any) -> Value:
    return apply(BroadcastTo(), x, *as_sizes(shape, "broadcast_to: shape"))


class StopGradient(Op):
    name = "stop_gradient"
    differentiable = False
    narrow = True

    def infer(self, x: Tensor) -> Spec:
        return x.spec

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return x


def _stop_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5)))
    yield Sample(rng.normal(size=(0, 5)))


@register(_stop_samples, lambda torch, x: x.detach())
def stop_gradient(x: Any) -> Value:
    return apply(StopGradient(), x)
