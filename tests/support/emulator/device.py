"""An emulated GPU under the real engine: only libcuda, NVRTC and CuPy's allocator are replaced."""

import ctypes
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import pytest
from support.emulator import build, forms
from support.host_device import HostAsCuda, host_as_device, on_host

from arena import Arena
from arena.devices import owner_of
from arena.devices.cuda import CudaDevice
from graph.engines.cuda import compiler

cupy = pytest.importorskip("cupy")


@cache
def library():
    return ctypes.CDLL(str(build.driver()))


def variable(name):
    """One of the integers that driver.cpp exports."""
    return ctypes.c_int.in_dll(library(), name)


def _allocate(nbytes):
    """Uninitialised, and of the exact size, so that AddressSanitizer sees a step past the end."""
    memory = np.full(nbytes, 0xFF, np.uint8)
    return cupy.cuda.MemoryPointer(
        cupy.cuda.UnownedMemory(memory.ctypes.data, nbytes, memory, 0), 0
    )


class EmulatedDevice(HostAsCuda):
    def activate(self):
        return cupy.cuda.using_allocator(_allocate)


def emulated_device(index=None):
    stream = ctypes.c_void_p.in_dll(library(), "emulated_stream").value
    return EmulatedDevice(index or 0, library(), 0, stream, current_stream=lambda: stream)


@contextmanager
def emulated(backwards=False):
    """Inside, `Builder(engine="cuda")` works. `backwards` runs blocks and threads from the last."""
    order = variable("backwards")
    before, order.value = order.value, backwards
    with (
        host_as_device(emulated_device),
        mock.patch.object(compiler, "binary", lambda text, arch: forms.bound_image(text)),
    ):
        try:
            yield
        finally:
            order.value = before


@contextmanager
def numpy_for_nodes():
    """CuPy cannot compute without a GPU. Inside, custom nodes get NumPy arrays over the same
    memory instead, in which the arena still finds its blocks."""

    def view(*arguments):
        return on_host(CudaDevice.view(*arguments))

    def owner(x):
        return x.array if type(x).__name__ == "Window" else owner_of(x)

    with (
        mock.patch.object(EmulatedDevice, "view", view),
        mock.patch.object(Arena, "_owner_of", staticmethod(owner)),
    ):
        yield


def to_device(array):
    """A CuPy copy of a NumPy array."""
    with cupy.cuda.using_allocator(_allocate):
        copy = cupy.empty(array.shape, array.dtype)
    on_host(copy)[...] = array
    return copy
