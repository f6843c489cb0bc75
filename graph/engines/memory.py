"""Makes tensors in an arena, and moves data into and out of them."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from arena import Arena
from graph.engines.arrays import aligned_zeros, as_array
from graph.engines.tensor import Owned, Shape, Tensor, row_major


class Memory:
    def __init__(self, arena: Arena) -> None:
        self.arena = arena

    def empty(self, shape: Shape, dtype: np.dtype, label: str | None = None) -> Tensor:
        """A step block, freed when the last tensor over it goes."""
        block = self.arena.lease(prod(shape) * dtype.itemsize, label)
        return Tensor(block, 0, shape, row_major(shape), dtype)

    def persistent(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """Zeros that no reset touches."""
        return Tensor.of(aligned_zeros(shape, dtype))

    def view(self, tensor: Tensor) -> Any:
        """An array of this engine's library over the tensor's own memory."""
        size = tensor.dtype.itemsize
        layout = tensor.offset * size, tuple([stride * size for stride in tensor.strides])
        if type(tensor.buffer) is Owned:
            return np.ndarray(tensor.shape, tensor.dtype, tensor.buffer.array, *layout)
        return self.arena.view(tensor.buffer, tensor.shape, tensor.dtype, *layout)

    def as_array(self, given: Any, what: str) -> Any:
        """What a user passed, as an array that `write` takes."""
        return as_array(given, what)

    def write(self, tensor: Tensor, array: Any) -> None:
        np.copyto(self.view(tensor), array, casting="unsafe")

    def upload(self, array: Any, dtype: np.dtype | None = None, label: str | None = None) -> Tensor:
        """Copies an array into a step block."""
        tensor = self.empty(array.shape, dtype or array.dtype, label)
        self.write(tensor, array)
        return tensor

    def download(self, tensor: Tensor) -> np.ndarray:
        """Copies a tensor into a NumPy array that belongs to the caller."""
        return self.view(tensor).copy()
