"""An emulated GPU under the real engine: only libcuda, NVRTC and CuPy's allocator are replaced."""

import ctypes
import dataclasses
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import numpy as np
import pytest
from support.emulator import build
from support.host_device import host_as_device, host_slab, on_host

from arena import Arena
from arena.adapters import cupy as adapter
from arena.adapters import owner_of
from graph.engines.cuda import CudaEngine, compiler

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


def emulated_slab(device_id=None, capacity=None):
    driver = library()
    stream = ctypes.c_void_p.in_dll(driver, "emulated_stream").value
    return dataclasses.replace(
        host_slab(device_id, capacity, lambda: stream),
        stream=stream,
        push_context=adapter.address_of(driver.cuCtxPushCurrent_v2),
        pop_context=adapter.address_of(driver.cuCtxPopCurrent_v2),
        memset32=adapter.address_of(driver.cuMemsetD32Async),
        driver=driver,
        activate=lambda: cupy.cuda.using_allocator(_allocate),
    )


@contextmanager
def emulated(backwards=False):
    """Inside, `Builder(engine="cuda")` works. `backwards` runs blocks and threads from the last."""
    order = variable("backwards")
    before, order.value = order.value, backwards
    with (
        host_as_device(emulated_slab),
        mock.patch.object(compiler, "binary", lambda text, arch: bytes(build.module(text))),
    ):
        try:
            yield
        finally:
            order.value = before


@contextmanager
def numpy_for_nodes():
    """CuPy cannot compute without a GPU. Inside, custom nodes get NumPy arrays over the same
    memory instead, in which the arena still finds its blocks."""

    def windows(view):
        def window(*arguments):
            array = view(*arguments)
            return on_host(array) if adapter.is_array(array) else array

        return window

    def owner(x):
        return x.array if type(x).__name__ == "Window" else owner_of(x)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(adapter, "view", windows(adapter.view)))
        patches.enter_context(mock.patch.object(CudaEngine, "view", windows(CudaEngine.view)))
        patches.enter_context(mock.patch.object(Arena, "_owner_of", staticmethod(owner)))
        yield


def to_device(array):
    """A CuPy copy of a NumPy array."""
    with cupy.cuda.using_allocator(_allocate):
        copy = cupy.empty(array.shape, array.dtype)
    on_host(copy)[...] = array
    return copy
