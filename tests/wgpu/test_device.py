"""An arena on a wgpu adapter: its blocks, its copies and its arrays."""

import copy
import gc
import signal
import threading
import weakref

import numpy as np
import pytest
from support.on_wgpu import PAGE, small_device
from support.processes import output_of

from arena import POISON, Arena, ArenaExhausted
from arena.devices import device_of
from arena.devices.wgpu import WgpuDevice
from arena.devices.wgpu.adapter import Adapter
from arena.devices.wgpu.regions import pieces_of, region_at


@pytest.fixture(params=["own limits", "small limits"])
def arena(request):
    device = "wgpu" if request.param == "own limits" else small_device()
    return Arena("1MiB", device=device, poison=True)


def is_poison(x):
    return bool((x.get().view("u4") == POISON).all())


def test_a_reset_poisons_all_but_what_is_pinned(arena):
    values = np.arange(40_000, dtype="f4")
    lost, kept = arena.array(values), arena.array(values, label="kept")
    assert is_poison(arena.empty(9)) and not arena.zeros(9).get().any()
    with arena.pinned(kept[5:], "a test"):
        arena.reset()
        assert is_poison(lost)
        np.testing.assert_array_equal(kept, values)
        assert arena.stats().pinned_bytes >= values.nbytes
        assert "kept" in str(arena.report())
        arena.free(kept)
        np.testing.assert_array_equal(kept, values)
    assert is_poison(kept)
    arena.assert_unpinned()
    with pytest.raises(ArenaExhausted):
        arena.alloc(1 << 20 | 1)


def test_fills_and_copies_keep_their_order_within_one_submission(arena):
    device, ones = device_of(arena), np.ones(64, "f4")
    saved, block = arena.alloc(256), arena.alloc(256)
    device.upload(block.ptr, ones)
    device.copy(saved.ptr, block.ptr, 256)
    arena.free(block)
    again = arena.zeros(64)
    assert again.ptr == block.ptr
    device.upload(again.ptr, ones[:1])
    assert (arena.view(saved, 64, "f4").get().sum(), again.get().sum()) == (64, 1)


def test_any_range_of_bytes_is_moved_and_its_neighbours_are_kept(arena):
    rng, device, size = np.random.default_rng(0), device_of(arena), 4 * PAGE
    model = rng.integers(0, 256, size, "u1")
    array = arena.array(model)
    for turn in range(90):
        n = int(rng.integers(0, [7, 300, size // 2][turn % 3]))
        low, high = (int(rng.integers(0, size // 2 - n + 1)) + half for half in (0, size // 2))
        to, source = rng.permutation([low, high]).tolist()
        if turn // 3 % 3 == 0:
            model[to : to + n] = rng.integers(0, 256, n, "u1")
            device.upload(array.ptr + to, model[to : to + n])
        elif turn // 3 % 3 == 1:
            model[to : to + n] = model[source : source + n]
            device.copy(array.ptr + to, array.ptr + source, n)
        else:
            model[to : to + n] = turn
            device.fill(array.ptr + to, n, turn)
        np.testing.assert_array_equal(array[source + 1 : to + n], model[source + 1 : to + n])
    np.testing.assert_array_equal(array, model)


def test_with_no_capacity_buffers_come_as_they_are_used_and_go_with_the_arena():
    arena = Arena(device=small_device())
    block = arena.alloc(100 * PAGE)
    region = weakref.ref(region_at(block.ptr))
    assert region().committed == 0
    arena.view(block, 3 * PAGE, "u1")[-1] = 7
    assert region().committed == 3 * PAGE
    assert [it.nbytes for it in pieces_of(block.ptr + 1, 2 * PAGE)] == [PAGE - 1, PAGE, 1]
    arena.poison = True
    arena.reset()  # its fills are still waiting when it goes
    page = weakref.ref(pieces_of(block.ptr, 1)[0].buffer)
    del arena, block
    gc.collect()
    assert region() is None
    small_device().synchronize()
    assert page() is None


def test_a_device_with_no_room_raises_and_loses_nothing(monkeypatch):
    arena = Arena(device=small_device(), poison=True)
    first = arena.array(np.arange(4))

    def refuse(*_):
        raise MemoryError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(Adapter, "buffer", refuse)
        large = arena.empty(PAGE)
        assert first.tolist() == [0, 1, 2, 3]
        with pytest.raises(MemoryError, match="no room"):
            large.get()
    large[...] = 2
    assert large.sum() == 2 * PAGE


def test_ctrl_c_during_a_submission_neither_loses_nor_repeats_it(arena, monkeypatch):
    device, submit, interrupted = device_of(arena), Adapter.submit, threading.Event()
    x = arena.array(np.arange(3))

    def interrupting(*arguments):
        while not interrupted.wait(0.01):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        submit(*arguments)

    def interrupt(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise KeyboardInterrupt

    signal.signal(signal.SIGUSR1, interrupt)
    device.copy(x.ptr, x.ptr + 8, 8)
    device.copy(x.ptr + 8, x.ptr + 16, 8)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Adapter, "submit", interrupting)
        device.synchronize()
    interrupted.set()
    assert x.tolist() == [1, 2, 2]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[1, ::-2, None],
        lambda x: x.T[..., 1].reshape(-1),
        lambda x: x.reshape(6, -1)[[0, 5]],
        lambda x: x[1, 2, 3],
        lambda x: x[:0],
        lambda x: x[x > 20],
        lambda x: (2 * x - x[0]) @ x[0].T,
        lambda x: np.where(x > 3, np.exp(-x), x.sum(-1, keepdims=True)),
        lambda x: np.concatenate([x, x.astype("f8")]).mean(),
        lambda x: np.add.reduce(x, where=x > 4),
        lambda x: [row.max() for row in x],
        lambda x: copy.deepcopy(x.transpose(1, 0, 2)),
        lambda x: f"{x[1, 2, 3, ...]:.2f}",
        lambda x: range(99)[x.astype("i8")[1, 2, 3, ...]],
        lambda x: [5 in x, 50 in x],
    ],
)
def test_numpy_reads_an_array(use):
    values = np.arange(24, dtype="f4").reshape(2, 3, 4)
    got = use(Arena("1MiB", device="wgpu").array(values))
    np.testing.assert_array_equal(np.asarray(got), np.asarray(use(values)), strict=True)


def test_writes_reach_the_device_or_are_refused():
    arena, values = Arena("1MiB", device="wgpu"), np.arange(12, dtype="f4").reshape(3, 4)
    array = arena.array(values)
    for x in (values, array):
        x -= 0.5 * x
        x.T[1] = -1
        x[::2, 2:] *= 3
        x.reshape(-1)[[0, 4]] = 9, 8
        np.add.at(x, ([1, 1], [3, 3]), 1)
        np.sqrt(abs(x[2]), out=x[2])
        np.copyto(x[0, :1], 4)
        np.clip(x, -0.5, 7, out=x)
        np.fill_diagonal(x, 5)
        np.modf(x[:, 2] + 1.25, out=(x[:, 0], x[:, 1]))  # each lies in the other's gaps
    np.testing.assert_array_equal(array, values)
    assert arena.owns(array.T[1:])
    with pytest.raises(ValueError, match="read-only"):
        array.sort()


def test_reshape_copies_when_told_to_and_not_when_told_not_to():
    array = Arena("1MiB", device="wgpu").zeros((2, 3))
    array.reshape(-1, copy=True)[0] = 1
    array.reshape(-1, copy=False)[1] = 2
    assert array.tolist() == [[0, 2, 0], [0, 0, 0]]
    with pytest.raises(ValueError, match="only a contiguous"):
        array.T.reshape(-1, copy=False)


_OUT_OF_MEMORY = """
import resource
import numpy as np
from arena import Arena
a = Arena(device="wgpu", poison=True)
x = a.array([1, 2])
x.get()
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (100 << 20), resource.RLIM_INFINITY))
x[0] = 3
large = a.empty(1 << 30, "uint8")
for attempt in lambda: Arena("1GiB", device="wgpu"), lambda: large[-1]:
    try:
        attempt()
    except MemoryError as error:
        print(error)
print(x.tolist())
"""


def test_wgpus_own_error_for_no_memory_is_a_memory_error():
    if not device_of(Arena("1MiB", device="wgpu")).adapter.software:
        pytest.skip("only a software adapter takes its memory from the process")
    *errors, kept = output_of("-c", _OUT_OF_MEMORY).strip().splitlines()
    assert ["has no room for" in it for it in errors] == [True, True] and kept == "[3, 2]"


def test_what_it_cannot_do_is_an_error():
    with pytest.raises(RuntimeError, match=r"no device 'wgpu:99'. wgpu finds 0: "):
        Arena(device="wgpu:99")
    with pytest.raises(ValueError, match="no limit named 'max-size'"):
        WgpuDevice.open(0, {"max-size": 1})
    with pytest.raises(RuntimeError, match="threads=32, and 64 are needed"):
        WgpuDevice.open(0, {"max-compute-workgroup-size-x": 32})
    with pytest.raises(MemoryError, match="at most 256"):
        Arena("1024GiB", device="wgpu")
    with pytest.raises(ValueError, match="no library allocates on a wgpu device"):
        Arena(device="wgpu").install()


_TRY = """
import os, sys
from arena import Arena
{}
try:
    Arena(device="wgpu")
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    ("before", "said"),
    [
        ("sys.modules['wgpu'] = None", "pip install 'pinarena[wgpu]'"),
        ("os.environ.update(VK_ICD_FILENAMES='none', VK_DRIVER_FILES='none')", "found no adapter"),
        ("Arena(device='wgpu'); os.fork() and os._exit(os.wait()[1])", "does not survive a fork"),
    ],
)
def test_a_device_that_cannot_open_says_why(before, said):
    assert said in output_of("-c", _TRY.format(before))
