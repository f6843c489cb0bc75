"""A device arena over host memory, on CuPy's real classes, for machines with no GPU.

Everything but the allocation of the slab is the code that a GPU would run. CuPy cannot run a kernel
or a copy without a driver, so read and write such arrays through `on_host`.
"""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np

from arena import Arena
from arena.devices.cuda import CudaDevice

_LIBC = ctypes.CDLL(None)


def fill_driver(push, pop, memset32):
    """The part of the driver that an arena's fills call."""
    return SimpleNamespace(
        cuCtxPushCurrent_v2=push, cuCtxPopCurrent_v2=pop, cuMemsetD32Async=memset32
    )


@dataclass(frozen=True)
class HostAsCuda(CudaDevice):
    current_stream: Callable = lambda: 0

    def allocate(self, capacity):
        nbytes = capacity or 1 << 30
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        return ctypes.addressof(ctypes.c_char.from_buffer(memory)), nbytes, memory


def host_device(index=None, **fields):
    # Fills run under the arena's lock, so the stand-ins must be C. abs(0) reports success, and
    # wmemset takes the first three arguments of cuMemsetD32Async.
    driver = fill_driver(_LIBC.abs, _LIBC.abs, _LIBC.wmemset)
    return HostAsCuda(index or 0, driver, context=0, stream=0, **fields)


@contextmanager
def host_as_device(open_device=host_device):
    """Inside, `Arena(device="cuda")` works, whoever calls it."""
    with mock.patch.object(CudaDevice, "open", open_device):
        yield


def device_arena(capacity=None, **options):
    with host_as_device():
        return Arena(capacity, device="cuda", **options)


def on_host(array):
    """A NumPy view of a CuPy array that lies in host memory. It keeps `array` alive."""

    class Window:
        def __init__(self):
            self.array = array
            self.__array_interface__ = {
                "version": 3,
                "data": (array.data.ptr, False),
                "shape": array.shape,
                "strides": array.strides,
                "typestr": array.dtype.str,
            }

    seen = np.asarray(Window()) if array.size else np.empty(array.shape, array.dtype)
    return seen if seen.dtype == array.dtype else seen.view(array.dtype)  # bfloat16 has no typestr
