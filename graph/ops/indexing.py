"""`x[index]`, as in NumPy.

The basic parts of an index make a view, which keeps each axis that an array indexes. Those axes are
then brought together, the arrays become one flat index into them, and one `Take` reads the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Literal, Size, Value
from graph.engines.dtypes import BOOL, INT64
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.common import broadcast_shapes
from graph.ops.slicing import arange, sliced
from graph.ops.take import Take, as_indices, check_indices
from graph.ops.view import Transpose

__all__: list[str] = []

_NAME = "slice"


class _Array(NamedTuple):
    """The indices for one axis."""

    indices: Any
    length: int | None = None
    """If they come from a mask, its size along that axis."""


def _is_integer(part: Any) -> bool:
    return isinstance(part, int | np.integer | Size) and not isinstance(part, bool)


def _parts(index: Any) -> Iterator[Any]:
    """The basic parts as they are, and an `_Array` for each axis that an array or mask indexes."""
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, Literal):
            part = part.number
        if part is None or part is ... or isinstance(part, slice) or _is_integer(part):
            yield part
        elif isinstance(part, Value):
            yield _Array(part)
        elif np.isscalar(part):
            raise GraphError(f"{_NAME}: cannot index with {type(part).__name__}")
        elif (array := as_indices(part, f"{_NAME}: the index")).dtype != BOOL:
            yield _Array(array)
        elif array.ndim:
            yield from map(_Array, np.nonzero(array), array.shape)
        else:
            raise GraphError(f"{_NAME}: cannot index with a mask of shape (): None adds an axis")


def _axes_in_view(parts: Sequence[Any]) -> list[int]:
    """The axis of the view that each array indexes. After a `...` it counts from the end."""
    kept = [part for part in parts if not _is_integer(part)]
    gap = next((at for at, part in enumerate(kept) if part is ...), len(kept))
    places = [at for at, part in enumerate(kept) if isinstance(part, _Array)]
    return [at if at < gap else at - len(kept) for at in places]


class _ToFront(Transpose):
    name = _NAME

    def order(self, shape: Shape) -> list[int]:
        front = [axis % len(shape) for axis in self.axes or ()]
        return front + [axis for axis in range(len(shape)) if axis not in front]


class _FlatIndex(Composite):
    """From indices for neighbouring axes of x, starting at `axis`, the row-major index into those
    axes together. Only the shape of x is used."""

    name = _NAME
    differentiable = False

    def __init__(self, axis: int, mask_lengths: Sequence[int | None]) -> None:
        self.axis, self.mask_lengths = axis, mask_lengths

    def _lengths(self, shape: Shape) -> Shape:
        return shape[self.axis :][: len(self.mask_lengths)]

    def infer(self, x: Tensor, *arrays: Tensor) -> Spec:
        for indices, length, of_mask in zip(arrays, self._lengths(x.shape), self.mask_lengths):
            check_indices(indices)
            if of_mask not in (None, length):
                raise GraphError(f"a mask has size {of_mask} along an axis of size {length}")
        try:
            return Spec(broadcast_shapes(*[indices.shape for indices in arrays]), INT64)
        except GraphError as error:
            raise GraphError(f"the index arrays do not fit each other: {error}") from None

    def define(self, ctx: Context, x: Operand, *arrays: Operand) -> Value:
        # Each index is looked up in a table of its axis's offsets. That counts a negative one from
        # the end, and refuses one out of range, which a sum of products would hide.
        lengths, offsets = self._lengths(x.shape), []
        for axis, indices in enumerate(arrays):
            stride = max(prod(lengths[axis + 1 :]), 1)
            offsets.append(
                apply(Take(_NAME, 0), arange(0, lengths[axis] * stride, stride), indices)
            )
        return sum(offsets[1:], offsets[0])


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 7, 5)), np.s_[1, 1:6:2, ..., None])
    yield Sample(rng.normal(size=(3, 7)), np.s_[..., -3:])
    yield Sample(rng.normal(size=(5, 3)), np.s_[4:2])
    yield Sample(rng.normal(size=(0, 3)), np.s_[:, 1])
    yield Sample(rng.normal(size=(5, 3)), np.array([[4, -1], [0, 2]]))
    yield Sample(rng.normal(size=(2, 3, 4)), np.s_[..., [[2], [-3]], [1, 3, 1]])
    yield Sample(rng.normal(size=(3, 4, 2)), np.s_[[True, False, True], 1:, [-1, 0]])


@register(_samples, lambda torch, x, index: x[index], name=_NAME)
def getitem(x: Any, index: Any) -> Value:
    """`x[index]`, for integers (which may be symbolic), slices, `...`, None, integer arrays and
    values, and constant bool masks."""
    parts = list(_parts(index))
    view = sliced(x, [slice(None) if isinstance(part, _Array) else part for part in parts])
    arrays = [part for part in parts if isinstance(part, _Array)]
    if not arrays:
        return view
    # NumPy counts integers among the arrays here. The axes of the indices take the place of these
    # parts if they stand side by side, and otherwise come first.
    places = [at for at, part in enumerate(parts) if isinstance(part, _Array) or _is_integer(part)]
    axes = _axes_in_view(parts)
    axis = axes[0]
    if places[-1] - places[0] >= len(places):
        view, axis = apply(_ToFront(axes), view), 0
    indices, mask_lengths = zip(*arrays)
    flat = indices[0]
    if mask_lengths != (None,):
        flat = apply(_FlatIndex(axis, mask_lengths), view, *indices)
    return apply(Take(_NAME, axis, len(arrays)), view, flat)
