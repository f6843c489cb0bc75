"""Copies between the host and a GPU, through page-locked buffers.

Given pageable memory, the driver may wait for the stream, or read it after the call has returned.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Sequence
from ctypes import c_uint64
from ctypes import c_void_p as handle
from typing import Any, NamedTuple

import numpy as np

from arena.devices.cuda_driver import (
    CU_EVENT_DISABLE_TIMING,
    CUDA_ERROR_NOT_READY,
    DriverContext,
    release_with,
)

UPLOAD_BUFFER_BYTES = 1 << 20
MAX_UPLOAD_BUFFERS = 128
DOWNLOAD_BUFFER_BYTES = 256 << 10
_ALIGNMENT = 64


class _Buffer(NamedTuple):
    """Page-locked memory."""

    address: int
    bytes: np.ndarray


class Staging:
    """The buffers of one stream, for any number of threads."""

    def __init__(self, gpu: DriverContext, stream: int) -> None:
        self._gpu, self._stream = gpu, stream
        self._resources: list[tuple[str, Any]] = []
        release_with(self, _release, gpu, self._resources)

        self._uploading = threading.Lock()
        self._buffer, self._used = self._new_buffer(UPLOAD_BUFFER_BYTES), 0
        self._full: deque[tuple[_Buffer, handle]] = deque()
        """From the oldest, each with an event that follows its last copy."""

        self._downloading = threading.Lock()
        self._downloaded = self._new_buffer(DOWNLOAD_BUFFER_BYTES)
        self._gathered = self._new("cuMemFree_v2", c_uint64, "cuMemAlloc_v2", DOWNLOAD_BUFFER_BYTES)

    def upload(self, target: int, source: np.ndarray) -> None:
        """It waits only if there are as many buffers as allowed, and all are still unread."""
        whole = np.frombuffer(source, np.uint8)
        # The context comes first: in a forked child, which may not have the buffers, it fails.
        with self._gpu, self._uploading:
            for offset in range(0, whole.size, UPLOAD_BUFFER_BYTES):
                self._upload_piece(target + offset, whole[offset : offset + UPLOAD_BUFFER_BYTES])

    def _upload_piece(self, target: int, piece: np.ndarray) -> None:
        nbytes = piece.size
        if self._used + nbytes > UPLOAD_BUFFER_BYTES:
            self._next_buffer()
        (address, memory), start = self._buffer, self._used
        self._used += _aligned(nbytes)
        memory[start : start + nbytes] = piece
        self._gpu.call_inside("cuMemcpyHtoDAsync_v2", target, address + start, nbytes, self._stream)

    def _next_buffer(self) -> None:
        gpu, full = self._gpu, self._full
        if len(full) + 1 >= MAX_UPLOAD_BUFFERS and not self._has_happened(full[0][1]):
            gpu.call("cuEventSynchronize", full[0][1])
        if full and self._has_happened(full[0][1]):
            buffer, event = full.popleft()
        else:
            buffer = self._new_buffer(UPLOAD_BUFFER_BYTES)
            event = self._new("cuEventDestroy_v2", handle, "cuEventCreate", CU_EVENT_DISABLE_TIMING)
        gpu.call("cuEventRecord", event, self._stream)
        # In this order, a Ctrl-C may lose a buffer, but cannot leave one in use twice.
        filled, self._buffer, self._used = self._buffer, buffer, 0
        full.append((filled, event))

    def _has_happened(self, event: handle) -> bool:
        status = self._gpu.status_of("cuEventQuery", event)
        if status not in (0, CUDA_ERROR_NOT_READY):
            raise self._gpu.error("cuEventQuery", status)
        return status == 0

    def download_all(self, copies: Sequence[tuple[np.ndarray, int]]) -> None:
        """Results that fit in the buffer are gathered on the GPU, and cross the bus as one copy.
        Larger ones go straight to their targets, which saves the host a pass over them."""
        small, large, used = [], [], 0
        for target, source in copies:
            if used + target.nbytes > DOWNLOAD_BUFFER_BYTES:
                large.append((target, source))
            elif target.nbytes:
                small.append((np.frombuffer(target, np.uint8), source, used))
                used += _aligned(target.nbytes)
        call, stream = self._gpu.call_inside, self._stream
        with self._gpu, self._downloading:
            try:
                self._queue_small(small)
                for target, source in large:
                    call("cuMemcpyDtoHAsync_v2", target.ctypes.data, source, target.nbytes, stream)
            finally:
                call("cuStreamSynchronize", stream)  # no copy may outlive its target
            for target, _, start in small:
                target[:] = self._downloaded.bytes[start : start + target.size]

    def _queue_small(self, small: Sequence[tuple[np.ndarray, int, int]]) -> None:
        if not small:
            return
        call, stream = self._gpu.call_inside, self._stream
        last, whole, last_start = small[-1]
        if len(small) > 1:
            whole = self._gathered
            for target, source, start in small:
                call("cuMemcpyDtoDAsync_v2", whole + start, source, target.size, stream)
        nbytes = last_start + last.size
        call("cuMemcpyDtoHAsync_v2", self._downloaded.address, whole, nbytes, stream)

    def _new_buffer(self, nbytes: int) -> _Buffer:
        address = self._new("cuMemFreeHost", handle, "cuMemHostAlloc", nbytes, 0)
        memory = (ctypes.c_ubyte * nbytes).from_address(address)
        return _Buffer(address, np.asarray(memory))

    def _new(self, free: str, kind: Any, make: str, *arguments: int) -> Any:
        resource = self._gpu.new(kind, make, *arguments).value
        self._resources.append((free, resource))
        return resource


def _release(gpu: DriverContext, resources: list[tuple[str, Any]]) -> None:
    gpu.call("cuCtxSynchronize")
    for free, resource in resources:
        gpu.call(free, resource)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
