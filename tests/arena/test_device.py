"""What is particular to a device arena."""

import ctypes
import weakref

import numpy as np
import pytest
from support.host_device import (
    HostAsCuda,
    device_arena,
    fill_driver,
    host_as_device,
    host_device,
    on_host,
)

from arena import POISON, Arena

cupy = pytest.importorskip("cupy")


def test_the_real_device_works_or_says_why_not():
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError:
        with pytest.raises(RuntimeError, match="no usable GPU"):
            Arena(device="cuda")
    else:
        assert cupy.isnan(Arena("1MiB", device="cuda", poison=True).empty(8)).all()


def test_step_blocks_are_cupy_arrays_aligned_to_512():
    a = device_arena("1MiB", poison=True)
    first, x = a.alloc(1), a.zeros((3, 4))
    assert isinstance(x, cupy.ndarray) and a.device == "cuda"
    assert first.nbytes == a.block_of(x.T[1:]).offset == 512
    assert not on_host(x).any()
    with a.pinned(x[1]):
        a.reset()
    assert not on_host(x).any()
    a.reset()
    assert np.isnan(on_host(x)).all()


def test_view_takes_an_offset_and_strides():
    a = device_arena()
    block = a.lease(64)
    on_host(a.view(block, 16, "int32"))[:] = range(16)
    assert on_host(a.view(block, (2, 2), "int32", 4, (4, 16))).tolist() == [[1, 5], [2, 6]]


def test_the_host_never_touches_the_slab_and_fills_go_to_its_stream(monkeypatch):
    calls = []
    pointer = ctypes.c_size_t
    push = ctypes.CFUNCTYPE(ctypes.c_int, pointer)(lambda context: calls.append(context) or 0)
    pop = ctypes.CFUNCTYPE(ctypes.c_int, pointer)(lambda _: calls.append("pop") or 0)
    memset = ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.c_uint, pointer, pointer)(
        lambda *arguments: calls.append(arguments) or 0
    )
    unmapped = 4096
    monkeypatch.setattr(HostAsCuda, "allocate", lambda *_: (unmapped, 4096, None))
    a = Arena(
        device=HostAsCuda(0, fill_driver(push, pop, memset), context=7, stream=9), poison=True
    )
    x = a.zeros(200)
    a.free(x)
    assert calls == [7, (unmapped, 0, 256, 9), "pop", 7, (unmapped, POISON, 256, 9), "pop"]
    assert a.trim() == 0
    with pytest.raises(BufferError, match="in device memory"):
        memoryview(a.block_of(x))


def test_another_stream_is_refused():
    with host_as_device(lambda *_: host_device(current_stream=lambda: 5)):
        a = Arena(device="cuda")
    with a.use(), pytest.raises(RuntimeError, match="stream"):
        cupy.empty(3)


def test_the_slab_goes_with_its_last_array(monkeypatch):
    slabs = [host_device().allocate_slab(None)]
    slab = weakref.ref(slabs[0])
    monkeypatch.setattr(HostAsCuda, "allocate_slab", lambda *_: slabs.pop())
    a = device_arena()
    x = a.empty(3)
    del a
    assert slab() is not None
    del x
    assert slab() is None


def test_numpy_is_refused():
    with pytest.raises(ValueError, match="serves 'cupy'"):
        device_arena().install("numpy")
