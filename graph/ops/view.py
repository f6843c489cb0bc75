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
from graph.ops.arguments import check_int
from graph.ops.common import axis_of, broadcast_shapes, sum_to, unbroadcast

__all__ = ["broadcast_to", "reshape", "stop_gradient", "swapaxes", "transpose"]


class Sized(Op):
    """An op on one tensor whose other operands are sizes, which may be symbolic."""

    numbers, tensors = True, (0,)

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def sizes(self, operands: Sequence[Any]) -> list[int]:
        return [check_int(size, "a size") for size in operands[1:]]


def _sizes(shape: Any, what: str) -> tuple[Any, ...]:
    if isinstance(shape, str):
        raise GraphError(f"{what} must be whole numbers, not {shape!r}")
    return tuple(shape) if np.iterable(shape) else (shape,)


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
    return apply(Reshape(), x, *_sizes(shape, "reshape: shape"))


class Transpose(Op):
    name = "transpose"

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
    return apply(Transpose(None if axes is None else _sizes(axes, "transpose: axes")), x)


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
    return apply(BroadcastTo(), x, *_sizes(shape, "broadcast_to: shape"))


class StopGradient(Op):
    name = "stop_gradient"
    differentiable = False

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
