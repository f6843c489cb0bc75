"""Reversing and repeating."""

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
from graph.core.value import Size, Value
from graph.engines.dtypes import is_float, widened
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import as_sizes, check_count, check_int
from graph.ops.common import axes_of, axis_of, reduce
from graph.ops.gather import take_along_axis
from graph.ops.samples import booleans, integers
from graph.ops.view import Sized

__all__ = ["flip", "repeat", "tile"]


class Flip(Op):
    name = "flip"
    narrow = True

    def __init__(self, axis: Any) -> None:
        self.axis = axis

    def infer(self, x: Tensor) -> Spec:
        axes_of(self.axis, x.shape)
        return x.spec

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        for axis in axes_of(self.axis, x.shape) if x.size else ():
            x = x.flipped(axis)
        return x

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (self.forward(ctx, grad),)

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        return (apply(self, grad),)


def _flip_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 19)), -1)
    yield Sample(rng.normal(size=(3, 1, 5)), axis=(0, 1))
    yield Sample(rng.integers(-9, 9, (3, 5)))
    yield Sample(rng.normal(size=(0, 3)), 1)


@register(_flip_samples, lambda torch, x, axis=None: x.flip(axes_of(axis, x.shape)))
def flip(x: Any, axis: int | Sequence[int] | None = None) -> Value:
    """A view with these axes reversed, or all of them."""
    return apply(Flip(axis), x)


_Broadcast = tuple[int, int, int]  # (outer, 1, inner) is broadcast to (outer, count, inner)


class _Repetition(Sized):
    """For each axis that grows, it copies one broadcast view. The operands after x are counts."""

    def layout(self, shape: Shape, counts: Sequence[int]) -> tuple[Shape, list[_Broadcast]]:
        """The result's shape, and the broadcasts that lead to it."""
        raise NotImplementedError

    def broadcasts(self, x: Any, *counts: int) -> list[_Broadcast]:
        return [sizes for sizes in self.layout(x.shape, counts)[1] if sizes[1] != 1]

    def infer(self, *operands: Any) -> Spec:
        counts = self.sizes(operands)
        if min(counts, default=0) < 0:
            raise GraphError(f"cannot repeat anything {min(counts)} times")
        return Spec(self.layout(operands[0].shape, counts)[0], operands[0].dtype)

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        x = operands[0]
        for outer, count, inner in self.broadcasts(*operands):
            source = ctx.reshape(x, (outer, 1, inner))
            x = ctx.copy(ctx.empty((outer, count, inner), x.dtype), source)
        return ctx.reshape(x, ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None]:
        if not is_float(grad.dtype):
            return (None,)
        for sizes in reversed(self.broadcasts(*ctx.inputs)):
            grad = reduce(
                ctx, ctx.reshape(grad, sizes), (1,), sizes[::2], dtype=widened(grad.dtype)
            )
        return (ctx.reshape(grad, ctx.inputs[0].shape),)

    def vjp(self, ctx: Context, grad: Operand, *operands: Any) -> tuple[Value]:
        total: Value = grad
        for sizes in reversed(self.broadcasts(*operands)):
            total = total.reshape(sizes).sum(1)
        return (total.reshape(operands[0].shape),)


class Tile(_Repetition):
    name = "tile"

    def layout(self, shape: Shape, counts: Sequence[int]) -> tuple[Shape, list[_Broadcast]]:
        sizes = [1] * (len(counts) - len(shape)) + list(shape)
        broadcasts = []
        for axis, count in zip(reversed(range(len(sizes))), reversed(counts)):
            broadcasts.append((prod(sizes[:axis]), count, prod(sizes[axis:])))
            sizes[axis] *= count
        # A count of zero empties the result, however large the broadcasts before it would be.
        return tuple(sizes), [(1, 0, prod(shape))] if 0 in counts else broadcasts


def _tile_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5)), 2)
    yield Sample(rng.normal(size=(3, 2)), (2, 1, 3))
    yield Sample(rng.normal(size=(3, 2)), (0, 2))
    yield Sample(booleans(rng, (5,)), (2, 2))


@register(
    _tile_samples,
    lambda torch, x, reps: x.tile(as_sizes(reps, "reps")),
    tolerance="accumulating",
)
def tile(x: Any, reps: Any) -> Value:
    """The whole of `x`, `reps` times along each of the last axes. Counts may be symbolic."""
    return apply(Tile(), x, *as_sizes(reps, "tile: reps"))


def _along(shape: Shape, axis: int | None) -> tuple[Shape, int]:
    """With no axis, `repeat` works on the flattened elements."""
    return ((prod(shape),), 0) if axis is None else (shape, axis_of(axis, shape))


class Repeat(_Repetition):
    name = "repeat"

    def __init__(self, axis: int | None) -> None:
        self.axis = axis

    def layout(self, shape: Shape, counts: Sequence[int]) -> tuple[Shape, list[_Broadcast]]:
        (shape, axis), (count,) = _along(shape, self.axis), counts
        after = shape[axis + 1 :]
        sizes = prod(shape[: axis + 1]), count, prod(after)
        return (*shape[:axis], shape[axis] * count, *after), [sizes]


class RepeatEach(Composite):
    """With a count for each of `length` elements. The second operand is the index of each copy."""

    name = "repeat"

    def __init__(self, axis: int | None, length: int) -> None:
        self.axis, self.length = axis, length

    def infer(self, x: Tensor, indices: Tensor) -> Spec:
        shape, axis = _along(x.shape, self.axis)
        if shape[axis] != self.length:
            raise GraphError(
                f"repeats has {self.length} counts for {shape[axis]} elements, in shape {x.shape}"
            )
        return Spec((*shape[:axis], indices.size, *shape[axis + 1 :]), x.dtype)

    def define(self, ctx: Context, x: Operand, indices: Operand) -> Value:
        shape, axis = _along(x.shape, self.axis)
        along = [indices.size if other == axis else 1 for other in range(len(shape))]
        return take_along_axis(x.reshape(shape), indices.reshape(along), axis)


def _repeat_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 2, 5)), 3, 1)
    yield Sample(rng.normal(size=(3, 2)), 2)
    yield Sample(rng.normal(size=(2, 3)), (2, 0, 3), axis=-1)
    yield Sample(rng.normal(size=(3, 2)), 0, 0)
    yield Sample(integers(-9, 9)(rng, (5,)), 2, -1)


@register(
    _repeat_samples,
    lambda torch, x, repeats, axis=None: x.repeat_interleave(torch.tensor(repeats), axis),
    tolerance="accumulating",
)
def repeat(x: Any, repeats: Any, axis: int | None = None) -> Value:
    """Repeats each element in place, as NumPy's does and PyTorch's `repeat_interleave`. `repeats`
    is one count, which may be symbolic, or a list with a count for each element along the axis."""
    counts = as_sizes(repeats, "repeat: repeats")
    if any(isinstance(n, Value) and (len(counts) > 1 or not isinstance(n, Size)) for n in counts):
        raise GraphError(
            "repeat: a shape cannot depend on data, so repeats must be numbers, or one size"
        )
    axis = None if axis is None else check_int(axis, "repeat: the axis")
    if len(counts) == 1:
        return apply(Repeat(axis), x, *counts)
    each = [check_count(count, "repeat: each of repeats", 0) for count in counts]
    return apply(RepeatEach(axis, len(each)), x, np.repeat(np.arange(len(each)), each))
