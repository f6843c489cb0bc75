"""What is particular to a device arena."""

import gc
from pathlib import Path

import numpy as np
import pytest
from support.emulator.device import Counts, cupy, setting, variable  # skips without CuPy
from support.host_device import device_arena, on_host
from support.processes import output_of

from arena import POISON, Arena, ArenaExhausted
from arena.devices import device_of

MIB = 1 << 20


@pytest.fixture
def gpu_of_256_mib():
    gc.collect()
    with setting(gpu_mebibytes=variable("used_mebibytes").value + 256):
        yield Counts()


@pytest.mark.gpu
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


def test_the_host_never_touches_the_slab_and_fills_go_to_its_stream():
    a = device_arena(poison=True)
    x = a.zeros(200)
    with setting(behind=True):
        a.free(x)
        assert not on_host(x).any()
        device_of(a).synchronize()
        assert (on_host(x).view("uint32") == POISON).all()
    with pytest.raises(BufferError, match="in device memory"):
        memoryview(a.block_of(x))


@pytest.mark.parametrize("capacity", [None, "2MiB"])
def test_the_slab_goes_with_its_last_array_once_the_stream_is_done_with_it(capacity):
    gc.collect()
    with setting(behind=True):
        counts, a = Counts(), device_arena(capacity)
        x = a.zeros(3)
        del a
        assert counts.used_mebibytes == 2
        del x
        assert counts.used_mebibytes == 0


def test_arenas_with_no_capacity_take_only_what_they_fill(gpu_of_256_mib):
    arenas = [device_arena() for _ in range(5)]
    assert gpu_of_256_mib.used_mebibytes == 0  # so all of it is left for lasting state
    for a in arenas:
        a.zeros(1)
    assert gpu_of_256_mib.used_mebibytes == 5 * 2
    x = arenas[-1].empty(200 * MIB, "uint8")
    on_host(x)[::MIB] = 7
    assert gpu_of_256_mib.used_mebibytes == 4 * 2 + 224
    assert len({a.stats().capacity for a in arenas}) == 1


def test_a_full_gpu_is_an_error_that_costs_no_memory(gpu_of_256_mib):
    a, other = device_arena(), device_arena("128MiB")
    kept = a.array([1.0, 2.0])
    with pytest.raises(ArenaExhausted, match=r"no cap(?s:.*)GPU 0 has only 126.0 MiB free, of"):
        a.alloc(150 * MIB)
    assert gpu_of_256_mib.used_mebibytes == 128 + 2
    with pytest.raises(MemoryError, match=r"more than the 126\.0 MiB that is free on GPU 0"):
        device_arena("127MiB")
    del other
    a.alloc(150 * MIB)
    assert on_host(kept).tolist() == [1, 2]
    a.check()


def test_trim_gives_back_what_lies_above_the_offset_but_not_under_poison(gpu_of_256_mib):
    a = device_arena()
    kept = a.zeros(3 * MIB, "uint8")
    with setting(behind=True):
        for _ in range(2):
            a.free(a.zeros(40 * MIB, "uint8"))
            assert gpu_of_256_mib.used_mebibytes == 64
            assert a.trim() == 60 * MIB and gpu_of_256_mib.used_mebibytes == 4
            a.check()
    assert a.trim() == 0 and not on_host(kept).any()
    a.poison = True
    a.free(stale := a.empty(MIB))
    assert a.trim() == 0 and np.isnan(on_host(stale)).all()


def test_a_gpu_with_no_virtual_memory_needs_a_capacity():
    with setting(has_virtual_memory=False):
        with pytest.raises(RuntimeError, match="Give a capacity"):
            device_arena()
        assert device_arena("1MiB").zeros(3).size == 3


def test_cupys_own_streams_and_devices_are_respected():
    output_of("-m", "pytest", "-q", Path(__file__).with_name("cupy_runtime_cases.py"))


def test_a_refusal_goes_by_the_devices_alignment():
    with pytest.raises(ArenaExhausted, match="multiple of 512 bytes, here to 1024"):
        device_arena(1000).alloc(513)


def test_numpy_is_refused():
    with pytest.raises(ValueError, match="serves 'cupy'"):
        device_arena().install("numpy")
