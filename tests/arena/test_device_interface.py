"""One suite for every Device, and for Memory over it.

The opaque device has no addresses that anything could dereference, and needs no driver. It
shows that the arena and Memory ask for nothing beyond the interface.
"""

import ctypes
import gc
import itertools
import weakref
from math import prod

import numpy as np
import pytest

from arena import Arena, devices
from arena.devices import Device, Slab
from graph import GraphError
from graph.engines import ENGINES, NumpyEngine
from graph.engines.dtypes import FLOAT32
from graph.engines.memory import Memory, address
from graph.engines.tensor import Tensor

RANGE = 1 << 32  # the addresses of one buffer
FILL = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_uint32)


class OpaqueArray:
    def __init__(self, hidden, ptr, base):
        self.hidden, self.ptr, self.base = hidden, ptr, base
        self.shape, self.dtype = hidden.shape, hidden.dtype
        self.strides, self.nbytes = hidden.strides, hidden.nbytes


class OpaqueDevice(Device):
    name, libraries, location = "opaque", ("opaque",), "opaque"

    def __init__(self):
        self._buffers, self._numbers = {}, itertools.count(1)

    @classmethod
    def open(cls, index):
        return cls()

    def _new(self, nbytes):
        number = next(self._numbers)
        self._buffers[number] = np.zeros(nbytes, np.uint8)
        return number * RANGE

    def _bytes(self, ptr, nbytes):
        return self._buffers[ptr // RANGE][ptr % RANGE :][:nbytes]

    def allocate_slab(self, capacity):
        # Python is safe under the arena's lock here, because these tests have one thread.
        fill = FILL(lambda _, ptr, nbytes, word: self._bytes(ptr, nbytes).view("u4").fill(word))
        function = ctypes.cast(fill, ctypes.c_void_p).value
        return Slab(capacity, self._new(capacity), 256, function, owner=fill)

    def zeros(self, shape, dtype):
        nbytes = prod(shape) * dtype.itemsize
        ptr = self._new(nbytes)
        return OpaqueArray(np.ndarray(shape, dtype, self._bytes(ptr, nbytes)), ptr, None)

    def upload(self, target, source):
        self._bytes(target, source.nbytes)[:] = source.reshape(-1).view("u1")

    def download_all(self, copies):
        for target, source in copies:
            target.reshape(-1).view("u1")[:] = self._bytes(source, target.nbytes)

    def copy(self, target, source, nbytes):
        assert abs(target - source) >= nbytes
        self._bytes(target, nbytes)[:] = self._bytes(source, nbytes)

    def fill(self, target, nbytes, byte):
        self._bytes(target, nbytes)[:] = byte

    def synchronize(self):
        pass

    def view(self, shape, dtype, base, offset, strides):
        hidden = np.ndarray(shape, dtype, self._bytes(base.ptr, RANGE), offset, strides)
        return OpaqueArray(hidden, base.ptr + offset, base)

    is_array = staticmethod(lambda x: isinstance(x, OpaqueArray))
    address_of = staticmethod(lambda array: array.ptr)
    owner_of = staticmethod(lambda array: array.base)
    to_host = staticmethod(lambda array: array.hidden.copy())


class OpaqueEngine(NumpyEngine):
    device = "opaque"

    def view(self, tensor):
        size, buffer = tensor.dtype.itemsize, self.memory.device._buffers[address(tensor) // RANGE]
        strides = [stride * size for stride in tensor.strides]
        return np.ndarray(*tensor.spec, buffer, address(tensor) % RANGE, strides)


@pytest.fixture
def opaque(monkeypatch):
    monkeypatch.setattr(devices, "KINDS", [*devices.KINDS, OpaqueDevice])


@pytest.fixture(params=["cpu", "cuda", "opaque", pytest.param("wgpu", marks=pytest.mark.wgpu)])
def make_engine(request, opaque):
    kind = {**ENGINES, "cpu": NumpyEngine, "opaque": OpaqueEngine}[request.param]

    def make():
        return kind(Arena("1MiB", device=request.param, poison=True))

    if request.param == "cuda":
        from support.emulator.device import emulated  # skips without CuPy

        with emulated():
            yield make
    else:
        yield make


@pytest.fixture
def memory(make_engine):
    engine = make_engine()
    yield engine.memory
    engine.arena.check()


def read(device, array):
    out = np.empty(array.shape, array.dtype)
    device.download(out, devices.address_of(array))
    return out.tolist()


def test_copies_and_fills_touch_only_their_bytes(memory):
    device = memory.device
    array = device.zeros((8,), np.dtype("uint8"))
    start = device.address_of(array)
    assert devices.kind_of(array).name == memory.arena.device
    device.upload(start + 1, np.uint8([1, 2]))
    device.copy(start + 4, start + 1, 2)
    device.fill(start + 6, 1, 9)
    device.upload(start, np.uint8([]))
    device.copy(start, start + 1, 0)
    device.fill(start, 0, 7)
    device.synchronize()
    assert read(device, array) == [0, 1, 2, 0, 1, 2, 9, 0]


def test_the_arena_makes_pins_and_poisons_the_arrays_of_its_device(memory):
    arena, device = memory.arena, memory.device
    kept, lost, zeros = arena.array([1.0, 2.0]), arena.array([3.0]), arena.zeros(2)
    assert read(device, zeros) == [0, 0]
    with arena.pinned(kept):
        arena.reset()
    assert read(device, kept) == [1, 2] and np.isnan(read(device, lost)).all()


LAYOUTS = [
    lambda t: t,
    lambda t: t.swapped(),
    lambda t: t.narrow(0, 3, 4, -1),
    lambda t: t.narrow(0, 1, 2).narrow(1, 0, 2, 2),
    lambda t: t.narrow(0, 0, 0),
]


@pytest.mark.parametrize("lasting", [False, True])
def test_memory_writes_any_layout_from_any_layout_of_the_same_tensor(memory, lasting):
    host, values = Memory(Arena()), np.arange(16).reshape(4, 4)
    for target, source in itertools.product(LAYOUTS, LAYOUTS):
        tensor = (memory.persistent if lasting else memory.empty)((4, 4), FLOAT32)
        expected = Tensor.of(values.astype(FLOAT32))
        memory.write(tensor, values)
        if target(tensor).shape == source(tensor).shape:
            memory.write(target(tensor), memory.as_array(memory.view(source(tensor)), "source"))
            host.view(target(expected))[...] = host.download(source(expected))
        else:
            memory.write(target(tensor), -host.download(target(expected)))
            host.view(target(expected))[...] *= -1
        np.testing.assert_array_equal(memory.download(tensor), host.view(expected))
        np.testing.assert_array_equal(memory.download(source(tensor)), host.view(source(expected)))


def test_an_arena_goes_with_its_engine_and_waits_for_no_collection(make_engine):
    gc.disable()
    try:
        engine = make_engine()
        engine.memory.download(engine.memory.upload(np.eye(2)).swapped())
        arena = weakref.ref(engine.arena)
        del engine
        assert arena() is None
    finally:
        gc.enable()


def test_a_strided_copy_with_no_engine_says_so():
    memory = Memory(Arena("1MiB", device=OpaqueDevice()))
    with pytest.raises(GraphError, match="strided copy on opaque needs an engine"):
        memory.download(memory.upload(np.eye(2)).swapped())


def test_arrays_of_any_device_come_to_the_host(opaque):
    on_host, text = np.ones(2), "not an array"
    assert devices.to_host(Arena("1MiB", device="opaque").array(on_host)).tolist() == [1, 1]
    assert devices.to_host(on_host) is on_host and devices.to_host(text) is text
    with pytest.raises(TypeError, match="a str is not an array of any device"):
        devices.address_of(text)


def test_a_slab_that_could_not_be_filled_is_refused(monkeypatch):
    monkeypatch.setattr(OpaqueDevice, "allocate_slab", lambda *_: Slab(4096, RANGE))
    with pytest.raises(ValueError, match="both `ptr` and `fill`"):
        Arena(device=OpaqueDevice())
