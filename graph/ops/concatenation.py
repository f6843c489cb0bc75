"""Joining values along an axis, and splitting one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.leaves import apply, as_value
from graph.core.op import Op, result_type
from graph.core.registry import Sample, register
from graph.core.schedule import MAX_NODES
from graph.core.value import Size, Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_int
from graph.ops.common import axis_of
from graph.ops.slicing import Cuts, Slice

__all__ = ["concatenate", "split", "stack"]


class Concatenate(Op):
    name = "concatenate"
    narrow = True

    def __init__(self, axis: int) -> None:
        self.axis = check_int(axis, f"{self.name}: the axis")

    def shape(self, shapes: list[Shape]) -> Shape:
        axis = axis_of(self.axis, shapes[0])
        before, after = shapes[0][:axis], shapes[0][axis + 1 :]
        for shape in shapes:
            if len(shape) != len(shapes[0]) or (shape[:axis], shape[axis + 1 :]) != (before, after):
                raise GraphError(f"shapes {shapes[0]} and {shape} differ outside axis {self.axis}")
        return (*before, sum(shape[axis] for shape in shapes), *after)

    def spans(self, joined: Shape, shapes: Sequence[Shape]) -> Iterator[tuple[int, int, int]]:
        """Each operand's place in the result, as (axis, start, length)."""
        axis, start = axis_of(self.axis, joined), 0
        for shape in shapes:
            length = shape[axis] if len(shape) == len(joined) else 1
            yield axis, start, length
            start += length

    def windows(self, ctx: Context, joined: Tensor) -> Iterator[Tensor]:
        """Views of those places, each in its operand's shape."""
        shapes = [spec.shape for spec in ctx.inputs]
        for shape, span in zip(shapes, self.spans(joined.shape, shapes)):
            yield ctx.reshape(joined.narrow(*span), shape)

    def infer(self, *operands: Tensor) -> Spec:
        return Spec(self.shape([x.shape for x in operands]), result_type(*operands))

    def forward(self, ctx: Context, *operands: Tensor) -> Tensor:
        out = ctx.output()
        for window, x in zip(self.windows(ctx, out), operands):
            if x.size:
                ctx.copy(window, x)
        return out

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor]:
        return list(self.windows(ctx, grad))

    def vjp(self, ctx: Context, grad: Operand, *operands: Operand) -> list[Value]:
        shapes = [x.shape for x in operands]
        return [
            grad[(*[slice(None)] * axis, slice(start, start + length))].reshape(shape)
            for shape, (axis, start, length) in zip(shapes, self.spans(grad.shape, shapes))
        ]


class Stack(Concatenate):
    name = "stack"

    def shape(self, shapes: list[Shape]) -> Shape:
        first = shapes[0]
        if others := set(shapes) - {first}:
            raise GraphError(f"every value must have one shape, not {first} and {min(others)}")
        if not -len(first) - 1 <= self.axis <= len(first):
            raise GraphError(f"axis {self.axis} is out of range for stacking shape {first}")
        axis = self.axis % (len(first) + 1)
        return (*first[:axis], len(shapes), *first[axis:])


def _join(op: Concatenate, values: Any) -> Value:
    if not isinstance(values, list | tuple) or not values:
        raise GraphError(f"{op.name}: it takes a list of one or more values, not {values!r}")
    return apply(op, *values)


def _concatenate_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample([rng.normal(size=(3, n, 5)) for n in (2, 7, 1)], 1)
    yield Sample([rng.normal(size=(3, n)) for n in (9, 0, 4)], axis=-1)
    yield Sample([rng.normal(size=(0, n)) for n in (2, 3)], 1)
    yield Sample([rng.integers(-9, 9, (n, 3)) for n in (2, 1)])


@register(_concatenate_samples, lambda torch, values, axis=0: torch.cat(values, axis))
def concatenate(values: Sequence[Any], axis: int = 0) -> Value:
    return _join(Concatenate(axis), values)


def _stack_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample([rng.normal(size=(3, 5)) for _ in range(3)], 1)
    yield Sample([rng.normal(size=(7, 3)) for _ in range(2)], axis=-1)
    yield Sample([rng.normal(size=()) for _ in range(2)])
    yield Sample([rng.normal(size=(0, 3))])


@register(_stack_samples, lambda torch, values, axis=0: torch.stack(values, axis))
def stack(values: Sequence[Any], axis: int = 0) -> Value:
    """Joins values of one shape along a new axis."""
    return _join(Stack(axis), values)


class Section(Slice):
    """The operands are the start and any stop; or none, for one of `count` equal parts."""

    name = "split"

    def __init__(self, axis: int, part: int = 0, count: int = 1) -> None:
        self.axis, self.part, self.count = axis, part, count

    def cuts(self, shape: Shape, sizes: Sequence[int]) -> Cuts:
        axis = axis_of(self.axis, shape)
        length, left = divmod(shape[axis], self.count)
        if left:
            raise GraphError(f"axis {self.axis} of {shape} does not make {self.count} equal parts")
        start, stop = (
            (*sizes, None)[:2] if sizes else (self.part * length, (self.part + 1) * length)
        )
        return [range(n)[start:stop] if at == axis else range(n) for at, n in enumerate(shape)]


def _split_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5, 9)), 3, -1)
    yield Sample(rng.normal(size=(3, 7)), (2, 2, -1), axis=1)
    yield Sample(rng.normal(size=(0, 4)), 2, 1)


@register(_split_samples, lambda torch, x, parts, axis=0: torch.tensor_split(x, parts, axis))
def split(x: Any, indices_or_sections: int | Sequence[Any], axis: int = 0) -> tuple[Value, ...]:
    """Views of that many equal parts, or of the parts between indices, which may be symbolic."""
    x = as_value(x, "split")
    if not np.iterable(indices_or_sections):
        count = check_int(indices_or_sections, "split: the number of parts")
        if not 1 <= count <= MAX_NODES:
            raise GraphError(f"split: the number of parts must be 1 to {MAX_NODES:,}, not {count}")
        return tuple(apply(Section(axis, part, count), x) for part in range(count))
    edges: list[Any] = [0]
    for index in indices_or_sections:
        edges.append(index if isinstance(index, Size) else check_int(index, "split: an index"))
    ends = [*pairwise(edges), edges[-1:]]
    return tuple(apply(Section(axis), x, *bounds) for bounds in ends)
