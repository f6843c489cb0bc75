"""A device arena over host memory, on CuPy's real classes, for machines with no GPU.

It is the code that a GPU would run, over the emulated driver. CuPy cannot run a kernel or a copy
without a real one, so read and write such arrays through `on_host`.
"""

import ctypes
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from unittest import mock

import numpy as np
from support.emulator import build

from arena import Arena
from arena.devices.cuda import CudaDevice
from arena.devices.cuda_driver import open_gpu


@cache
def library():
    return ctypes.CDLL(str(build.driver()))


def arena_stream():
    return ctypes.c_void_p.in_dll(library(), "emulated_stream").value


@dataclass(eq=False)
class HostAsCuda(CudaDevice):
    """It answers what CuPy would ask of the CUDA runtime."""

    current_stream: Callable = arena_stream

    @classmethod
    def emulated(cls, index=None, **fields):
        index, context = open_gpu(library(), index or 0)
        return cls(index, library(), context, arena_stream(), **fields)

    def current_gpu(self):
        return self.index


@contextmanager
def host_as_device(open_device=HostAsCuda.emulated):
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
