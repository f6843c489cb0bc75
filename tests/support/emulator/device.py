"""An emulated GPU under the real engine: only libcuda, NVRTC and CuPy's allocator are replaced.

The kernels' own sources are built with g++, and a block's threads run as fibers. That finds a
missing barrier, a misaligned vector and, under `make test-asan`, a step out of bounds. It cannot
show that the real driver accepts our calls, that NVRTC and a GPU round as g++ and the CPU do, or a
race that needs two blocks at once or an order of threads other than the two that it runs.
"""

import ctypes
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from support.emulator import forms
from support.host_device import HostAsCuda, host_as_device, library, on_host

from arena import Arena
from arena.devices import owner_of
from arena.devices.cuda import CudaDevice
from graph.engines.cuda import compiler

cupy = pytest.importorskip("cupy")


def variable(name):
    """One of the integers that driver.cpp exports."""
    return ctypes.c_int.in_dll(library(), name)


@contextmanager
def setting(**values):
    """Gives some of those integers other values, for the length of a `with`."""
    before = {name: variable(name).value for name in values}
    try:
        for name, value in values.items():
            variable(name).value = value
        yield
    finally:
        library().emulated_catch_up()
        for name, value in before.items():
            variable(name).value = value


class Counts:
    """By how much each of those integers has grown since this was made."""

    _NAMES = "waits kernel_launches graph_launches downloads pageable_copies"
    _NAMES += " live_handles used_mebibytes"

    def __init__(self):
        self._start = {name: variable(name).value for name in self._NAMES.split()}

    def __getattr__(self, name):
        return variable(name).value - self._start[name]


class _Allocation:
    """As in CuPy's pool, work that is queued may still use it after it has been dropped."""

    def __init__(self, nbytes):
        self.memory = np.full(nbytes, 0xFF, np.uint8)
        self._catch_up = library().emulated_catch_up if variable("behind") else None

    def __del__(self):
        if self._catch_up:
            self._catch_up()


def _allocate(nbytes):
    """Uninitialised, and of the exact size, so that AddressSanitizer sees a step past the end."""
    owner = _Allocation(nbytes)
    memory = cupy.cuda.UnownedMemory(owner.memory.ctypes.data, nbytes, owner, 0)
    return cupy.cuda.MemoryPointer(memory, 0)


class EmulatedDevice(HostAsCuda):
    def activate(self):
        return cupy.cuda.using_allocator(_allocate)


emulated_device = EmulatedDevice.emulated


@contextmanager
def emulated(backwards=False):
    """Inside, `Builder(engine="cuda")` works. `backwards` runs blocks and threads from the last."""
    with (
        setting(backwards=backwards),
        host_as_device(emulated_device),
        mock.patch.object(compiler, "binary", lambda text, arch: forms.bound_image(text)),
    ):
        yield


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
