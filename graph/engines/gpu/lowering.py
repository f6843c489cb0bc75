"""Scratch, ranges and views, for the code that turns a launch into grids of threads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import prod

import numpy as np

from graph.engines.tensor import Shape, Tensor, row_major

SCRATCH = object()  # the buffer of a tensor in scratch, which has no address yet


class ScratchUser:
    """Lays out the temporary tensors of one launch."""

    scratch_bytes = 0

    def scratch(self, shape: Shape, dtype: np.dtype) -> Tensor:
        offset = ceil_div(self.scratch_bytes, 64) * 64
        self.scratch_bytes = offset + prod(shape) * dtype.itemsize
        return Tensor(SCRATCH, offset // dtype.itemsize, shape, row_major(shape), dtype)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is not below n."""
    return 1 << max(n - 1, 0).bit_length()


def ranges(count: int, most: int, unit: int = 1) -> Iterator[tuple[int, int]]:
    """Cuts `count` items into the fewest ranges of at most `most`, and gives their starts and
    lengths. They are about equally long, and start at multiples of `unit`, which outranks `most`.
    A count of zero gives one empty range."""
    units = max(ceil_div(count, unit), 1)
    step = unit * ceil_div(units, ceil_div(units, max(most // unit, 1)))
    for start in range(0, max(count, 1), step):
        yield start, min(step, count - start)


def without_repeats(t: Tensor, axes: Iterable[int]) -> Tensor:
    """The tensor with each of these axes cut to one element, if it is broadcast along it."""
    for axis in axes:
        if t.strides[axis] == 0:
            t = t.narrow(axis, 0, min(t.shape[axis], 1))
    return t


def embedding_as_gather(table: Tensor, ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The operands of an embedding, as those of a gather or a scatter."""
    lines = 1, *rows.shape
    column = Tensor(ids.buffer, ids.offset, lines, (0, 1, 0), ids.dtype)
    return table.broadcast((1, *table.shape)), column, rows.broadcast(lines)


def merged(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same elements in the first tensor's memory order, under as few axes as all allow."""
    first = tensors[0]
    shape: list[int] = []
    kept: list[int] = []  # of each merged run of axes, the innermost
    for axis in sorted(range(first.ndim), key=lambda axis: -abs(first.strides[axis])):
        n = first.shape[axis]
        if n == 1:
            continue
        if kept and all(t.strides[kept[-1]] == n * t.strides[axis] for t in tensors):
            shape[-1], kept[-1] = shape[-1] * n, axis
        else:
            shape.append(n)
            kept.append(axis)
    if not kept:  # one element, in the form that any number of contiguous ones have
        return [Tensor(t.buffer, t.offset, (1,), (1,), t.dtype) for t in tensors]
    return [
        Tensor(t.buffer, t.offset, (*shape,), tuple(t.strides[a] for a in kept), t.dtype)
        for t in tensors
    ]
