"""A strided view of a buffer. Everything here is metadata: no method reads or writes an element."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from arena import devices
from graph.engines import _kernels

Shape = tuple[int, ...]

MAX_RANK = _kernels.MAX_RANK
MAX_ELEMENTS = 2**48


class Spec(NamedTuple):
    """What is known of a tensor before it has memory."""

    shape: Shape
    dtype: np.dtype


class Owned:
    """A buffer outside the step blocks: the memory of a contiguous array of any device."""

    __slots__ = ("array", "nbytes", "ptr")

    def __init__(self, array: Any) -> None:
        self.array = array
        self.nbytes: int = array.nbytes
        self.ptr: int = (
            array.ctypes.data if type(array) is np.ndarray else devices.address_of(array)
        )


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


class Tensor:
    """`offset` and `strides` count elements. Views share `buffer`, so a leased block is freed when
    its last view goes."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(
        self, buffer: Any, offset: int, shape: Shape, strides: Shape, dtype: np.dtype
    ) -> None:
        self.buffer = buffer
        self.offset = offset
        self.shape = shape
        self.strides = strides
        self.dtype = dtype

    @staticmethod
    def of(array: Any) -> Tensor:
        """Shares the memory of a C-contiguous array."""
        return Tensor(Owned(array), 0, array.shape, row_major(array.shape), array.dtype)

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype}, strides={self.strides}, offset={self.offset})"

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        dense = row_major(self.shape)
        if self.strides == dense or 0 in self.shape:
            return True
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense))

    def retyped(self, kind: type[Tensor]) -> Tensor:
        """The same view, as an instance of this class or of a subclass that marks it."""
        return kind(self.buffer, self.offset, self.shape, self.strides, self.dtype)

    def permute(self, axes: Sequence[int]) -> Tensor:
        shape = tuple([self.shape[axis] for axis in axes])
        strides = tuple([self.strides[axis] for axis in axes])
        return Tensor(self.buffer, self.offset, shape, strides, self.dtype)

    def swapped(self) -> Tensor:
        """With the last two axes exchanged."""
        n, s = self.shape, self.strides
        shape, strides = (*n[:-2], n[-1], n[-2]), (*s[:-2], s[-1], s[-2])
        return Tensor(self.buffer, self.offset, shape, strides, self.dtype)

    def broadcast(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        kept = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides)]
        strides = (0,) * (len(shape) - len(kept)) + tuple(kept)
        return Tensor(self.buffer, self.offset, shape, strides, self.dtype)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        """`length` elements along an axis (not negative), from `start` and `step` apart."""
        stride = self.strides[axis]
        offset = self.offset + (start * stride if length and 0 not in self.shape else 0)
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], stride * step, *self.strides[axis + 1 :])
        return Tensor(self.buffer, offset, shape, strides, self.dtype)

    def flipped(self, axis: int) -> Tensor:
        return self.narrow(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def view(self, shape: Shape) -> Tensor | None:
        """The same elements under another shape of equal size; None if that takes a copy."""
        if shape == self.shape:
            return self
        strides = _restride(self.shape, self.strides, shape)
        if strides is None:
            return None
        return Tensor(self.buffer, self.offset, shape, strides, self.dtype)


_kernels.register_tensor(Tensor)


@lru_cache(maxsize=1024)
def _restride(old: Shape, old_strides: Shape, new: Shape) -> Shape | None:
    if 0 in old:
        return row_major(new)
    # Merge the old axes into runs of evenly spaced elements. New axes may only divide a run.
    runs: list[tuple[int, int]] = []
    for n, stride in zip(old, old_strides):
        if n > 1 and runs and runs[-1][1] == n * stride:
            runs[-1] = (runs[-1][0] * n, stride)
        elif n > 1:
            runs.append((n, stride))
    strides = []
    left, stride = 1, 1
    for n in reversed(new):
        if left == 1 and n > 1:
            left, stride = runs.pop()
        if left % n:
            return None
        strides.append(stride)
        left, stride = left // n, stride * n
    return tuple(reversed(strides))
