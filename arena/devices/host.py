"""The host's own memory, with NumPy's arrays. Every copy has finished when it returns."""

import ctypes
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Self

import numpy as np

from arena import adapters
from arena._shim import Heap
from arena.devices.base import Device, Slab

_CACHE_LINE = 64


class HostDevice(Device):
    name = "cpu"
    libraries = ("numpy", "torch")
    host_visible = True
    location = "cpu"

    @classmethod
    def open(cls, index: int | None) -> Self:
        return cls()

    def allocate_slab(self, capacity: int | None) -> Slab:
        return Slab(capacity or 0)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """It starts on a cache line, so that no vector load straddles two."""
        memory = np.zeros(prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)

    def upload(self, target: int, source: np.ndarray) -> None:
        self.copy(target, source.ctypes.data, source.nbytes)

    def download_all(self, copies: Sequence[tuple[np.ndarray, int]]) -> None:
        for target, source in copies:
            self.copy(target.ctypes.data, source, target.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def fill(self, target: int, nbytes: int, byte: int) -> None:
        ctypes.memset(target, byte, nbytes)

    def synchronize(self) -> None:
        pass

    view: Any = np.ndarray  # it takes the same arguments, and saves a Python call for each view

    def route(self, heap: Heap, library: str) -> Callable[[], object]:
        return adapters.route(heap, library)

    @staticmethod
    def is_array(x: object) -> bool:
        return isinstance(x, np.ndarray)

    @staticmethod
    def address_of(array: np.ndarray) -> int:
        return array.ctypes.data

    @staticmethod
    def owner_of(array: Any) -> object:
        return array.base

    @staticmethod
    def to_host(array: np.ndarray) -> np.ndarray:
        return array


HOST = HostDevice()
