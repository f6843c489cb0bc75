"""The Device of a wgpu adapter."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from arena._shim import Block, Heap
from arena.devices.base import Device, Slab
from arena.devices.wgpu.adapter import Adapter, Read
from arena.devices.wgpu.array import WgpuArray, flat_bytes
from arena.devices.wgpu.queue import Queue
from arena.devices.wgpu.regions import ALIGNMENT, MAX_BYTES, Region, pieces_of
from arena.sizes import format_size

_opening = threading.Lock()


class WgpuDevice(Device):
    """A process has one for each adapter and set of limits, which all its arenas share.

    It does not survive a fork. An arena keeps its memory until it is dropped, even after `trim`.
    To try the limits of a smaller adapter, write
    `Arena(device=WgpuDevice.open(0, {"max-buffer-size": 1 << 20}))`.
    """

    name = "wgpu"

    def __init__(self, index: int, limits: tuple[tuple[str, int], ...]) -> None:
        self.adapter = Adapter(index, dict(limits))
        self.queue = Queue(self.adapter)
        self._location = " ".join([f"wgpu:{index}", *[f"{name}={n}" for name, n in limits]])
        # Lasting arrays share pages too, since each buffer that a kernel touches takes a binding.
        slab = self.allocate_slab(None)
        self._lasting = Heap(slab.nbytes, slab)

    @classmethod
    def open(cls, index: int | None, limits: Mapping[str, int] | None = None) -> Any:
        """Adapters are numbered from the fastest kind. `limits`, such as "max-buffer-size", lowers
        those of the adapter."""
        with _opening:
            device = _opened(index or 0, tuple(sorted((limits or {}).items())))
        device.queue.check_process()
        return device

    @property
    def location(self) -> str:
        return self._location

    # ---- Memory ----

    def allocate_slab(self, capacity: int | None) -> Slab:
        if capacity is not None and capacity > MAX_BYTES:
            raise MemoryError(f"Arena: a wgpu arena holds at most {format_size(MAX_BYTES)}")
        region = Region(self.adapter, capacity)
        fills = self.queue.fills
        return Slab(region.nbytes, region.address, ALIGNMENT, *fills.hook, (region, fills))

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> WgpuArray:
        block = self._lasting.adopt(prod(shape) * dtype.itemsize)
        self.fill(block.ptr, block.nbytes, 0)
        return self.view(shape, dtype, block, 0, None)

    # ---- Copies and fills ----

    def upload(self, target: int, source: np.ndarray) -> None:
        self.queue.check_process()
        self.queue.add(self.queue.moves.upload(target, flat_bytes(source)), source.nbytes)

    def download_all(self, copies: Sequence[tuple[np.ndarray, int]]) -> None:
        reads = [
            Read(flat_bytes(target)[it.start : it.start + it.nbytes], it.buffer, it.offset)
            for target, source in copies
            for it in pieces_of(source, target.nbytes)
        ]
        self.queue.submit(reads)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.queue.add(self.queue.moves.copy(target, source, nbytes))

    def fill(self, target: int, nbytes: int, byte: int) -> None:
        self.queue.add(self.queue.moves.fill(target, nbytes, byte * 0x01010101))

    def synchronize(self) -> None:
        self.queue.submit([])

    # ---- Arrays ----

    def view(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        base: Any,
        offset: int,
        strides: tuple[int, ...] | None,
    ) -> WgpuArray:
        block = base if isinstance(base, Block) else base.block
        return WgpuArray(self, block, base.ptr + offset, shape, np.dtype(dtype), strides)

    def why_unreadable(self, array: Any) -> str | None:
        if array.device is self:
            return None
        return f"is on {array.device.location}, and not on {self.location}"

    @staticmethod
    def is_array(x: object) -> bool:
        return isinstance(x, WgpuArray)

    @staticmethod
    def address_of(array: Any) -> int:
        return array.ptr

    @staticmethod
    def owner_of(array: Any) -> Block:
        return array.block

    @staticmethod
    def to_host(array: Any) -> np.ndarray:
        return array.get()


_opened = functools.cache(WgpuDevice)
