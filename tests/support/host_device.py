"""A device arena over host memory, on CuPy's real classes, for machines with no GPU.

Everything but the allocation of the slab is the code that a GPU would run. CuPy cannot run a kernel
or a copy without a driver, so read and write such arrays through `on_host`.
"""

import ctypes
import mmap
from contextlib import contextmanager
from unittest import mock

import numpy as np

from arena import Arena
from arena.adapters import cupy as adapter

_LIBC = ctypes.CDLL(None)


def host_slab(device_id=None, capacity=None, current_stream=lambda: 0):
    nbytes = capacity or 1 << 30
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    return adapter.DeviceSlab(
        ptr=ctypes.addressof(ctypes.c_char.from_buffer(memory)),
        nbytes=nbytes,
        device_id=device_id or 0,
        context=0,
        stream=0,
        # Fills run under the arena's lock, so the stand-ins must be C. abs(0) reports success, and
        # wmemset takes the first three arguments of cuMemsetD32Async.
        push_context=adapter.address_of(_LIBC.abs),
        pop_context=adapter.address_of(_LIBC.abs),
        memset32=adapter.address_of(_LIBC.wmemset),
        current_stream=current_stream,
        owners=memory,
    )


@contextmanager
def host_as_device(make_slab=host_slab):
    """Inside, `Arena(device="cuda")` works, whoever calls it."""
    with mock.patch.object(adapter, "allocate_slab", make_slab):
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

    return np.asarray(Window()) if array.size else np.empty(array.shape, array.dtype)
