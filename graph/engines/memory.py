"""Makes tensors in an arena, and moves data into and out of them, on any device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from arena import Arena
from arena.devices import device_of
from graph.engines.arrays import as_array, check_array, held_as
from graph.engines.dtypes import BOOL, DTYPES, INT64, is_narrow
from graph.engines.errors import GraphError
from graph.engines.program import single
from graph.engines.tensor import Owned, Shape, Tensor, row_major

Copies = Sequence[tuple[np.ndarray, Tensor]]
"""Contiguous arrays on the host, each with the tensor that it is to be filled from."""


def address(tensor: Tensor) -> int:
    """Where its first element lies on its device."""
    return tensor.buffer.ptr + tensor.offset * tensor.dtype.itemsize


class Memory:
    """A device copies only contiguous bytes. So where the host cannot touch the memory, a strided
    or casting copy runs the `map` kernel through `launch`, which is an engine's method."""

    def __init__(self, arena: Arena, launch: Callable[..., None] | None = None) -> None:
        self.arena, self.device = arena, device_of(arena)
        self._host_visible = self.device.host_visible
        self._launch = launch
        self.new_result: Callable[[Shape, np.dtype], Any] = np.empty
        """Makes the contiguous array in which a replay returns a result. It may be the device's."""

    def empty(self, shape: Shape, dtype: np.dtype, label: str | None = None) -> Tensor:
        """A step block, freed when the last tensor over it goes."""
        block = self.arena.lease(prod(shape) * dtype.itemsize, label)
        return Tensor(block, 0, shape, row_major(shape), dtype)

    def persistent(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """A tensor of zeros that no reset of the arena touches."""
        return Tensor.of(self.device.zeros(shape, dtype))

    def view(self, tensor: Tensor) -> Any:
        """An array of the device's library over the tensor's own memory."""
        size = tensor.dtype.itemsize
        layout = tensor.offset * size, tuple([stride * size for stride in tensor.strides])
        if type(tensor.buffer) is Owned:
            return self.device.view(tensor.shape, tensor.dtype, tensor.buffer.array, *layout)
        return self.arena.view(tensor.buffer, tensor.shape, tensor.dtype, *layout)

    def as_array(self, given: Any, what: str) -> Any:
        """What a user passed, as an array that `write` takes. The device's own stay there."""
        if self._host_visible or not self.device.is_array(given):
            return as_array(given, what)
        if reason := self.device.why_unreadable(given):
            raise GraphError(f"{what} {reason}")
        check_array(given, what)
        return given

    def write(self, tensor: Tensor, array: Any) -> None:
        """Copies an array of NumPy's or of the device's into a tensor, and casts it."""
        if self._host_visible:
            np.copyto(self.view(tensor), array, casting="unsafe")
        elif self.device.is_array(array):
            self._copy_on_device(tensor, self._borrow(array))
        elif not tensor.contiguous:
            self._map(tensor, self.upload(array, tensor.dtype, "staging"))
        else:
            self.device.upload(address(tensor), _laid_out_as(tensor, array))

    def upload(self, array: Any, dtype: np.dtype | None = None, label: str | None = None) -> Tensor:
        """Copies an array into a step block."""
        tensor = self.empty(array.shape, dtype or array.dtype, label)
        self.write(tensor, array)
        return tensor

    def download(self, tensor: Tensor) -> np.ndarray:
        """Copies a tensor into a NumPy array that belongs to the caller."""
        if self._host_visible:
            return self.view(tensor).copy()
        array = np.empty(*tensor.spec)
        self.download_all([(array, tensor)])
        return array

    def deliver(self, array: Any, tensor: Tensor) -> None:
        """Queues a copy into a contiguous array of the device's."""
        self._copy_on_device(Tensor.of(array), tensor)

    def download_all(self, copies: Copies) -> None:
        """Makes all the copies with one wait."""
        if self._host_visible:
            for array, tensor in copies:
                np.copyto(array, self.view(tensor))
            return
        dense = [(array, self._dense(tensor)) for array, tensor in copies]
        self.device.download_all([(array, address(tensor)) for array, tensor in dense])

    def _dense(self, t: Tensor) -> Tensor:
        return t if t.contiguous else self._map(self.empty(*t.spec, "staging"), t)

    def _borrow(self, array: Any) -> Tensor:
        """A tensor over an array of the device's, or over a copy that kernels can read."""
        size = array.dtype.itemsize
        is_held = array.dtype in DTYPES or is_narrow(array.dtype)
        if not is_held or any(stride % size for stride in array.strides):
            with self.device.activate():
                array = array.astype(held_as(array.dtype), order="C")
        strides = tuple([stride // array.dtype.itemsize for stride in array.strides])
        return Tensor(Owned(array), 0, array.shape, strides, array.dtype)

    def _copy_on_device(self, target: Tensor, source: Tensor) -> None:
        if _overlap(target, source):
            # As in `p.data = p.data.T`: a kernel would read what it has already overwritten.
            source = self._map(self.empty(source.shape, target.dtype, "staging"), source)
        if source.contiguous and target.contiguous and source.spec == target.spec:
            self.device.copy(address(target), address(source), source.nbytes)
        else:
            self._map(target, source)

    def _map(self, target: Tensor, source: Tensor) -> Tensor:
        if self._launch is None:
            raise GraphError(f"a strided copy on {self.device.name} needs an engine to run it")
        dtype = INT64 if source.dtype == BOOL else source.dtype
        self._launch("map", (target,), (source,), (single(None, dtype, (None,)),))
        return target


def _laid_out_as(tensor: Tensor, array: Any) -> np.ndarray:
    """The array's values as the bytes of a contiguous tensor, with no copy if they are so."""
    is_alike = type(array) is np.ndarray and (array.shape, array.dtype) == tensor.spec
    if is_alike and array.flags.c_contiguous:
        return array
    copy = np.empty(tensor.shape, tensor.dtype)
    np.copyto(copy, array, casting="unsafe")
    return copy


def _overlap(a: Tensor, b: Tensor) -> bool:
    (a_start, a_stop), (b_start, b_stop) = extent(a), extent(b)
    shift = b.buffer.ptr - a.buffer.ptr
    return a_start < b_stop + shift and b_start + shift < a_stop


def extent(t: Tensor) -> tuple[int, int]:
    """The first byte of its buffer that it touches, and the one after the last."""
    reaches = [(n - 1) * stride for n, stride in zip(t.shape, t.strides)]
    below, above = sum(it for it in reaches if it < 0), sum(it for it in reaches if it > 0)
    return (t.offset + below) * t.dtype.itemsize, (t.offset + above + 1) * t.dtype.itemsize
