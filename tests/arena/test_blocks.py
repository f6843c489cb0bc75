"""Leases, pins as objects, views, and bad input."""

import copy
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from arena import Arena, format_size, parse_size


@pytest.fixture
def a():
    arena = Arena("256MiB", on_warning=pytest.fail)
    gc.disable()
    yield arena
    gc.enable()
    arena.check()


def test_a_lease_ends_with_its_last_view(a):
    x = a.view(a.lease(64, "node"), (4, 4), "float32").T[1:]
    assert a.block_of(x).label == "node" and a.stats().live_bytes == 64
    del x
    assert a.stats().live_bytes == 0


def test_a_lease_that_is_already_dead_ends_in_silence(a):
    killed, freed = a.lease(64), a.lease(64)
    a.free(freed)
    a.reset()
    new = a.alloc(128)
    del killed, freed
    assert new.alive and a.stats().stale_frees == 0


def test_a_held_lease_is_deferred(a):
    pin = a.hold(a.lease(64), label="saver")
    assert a.stats().deferred_bytes == 64
    del pin
    assert a.stats().live_bytes == 0


def test_a_pin_is_released_once(a):
    block = a.alloc(64)
    first, second = a.hold(block), a.hold(block)
    first.release(), first.release()
    del first
    assert block.pins == 1
    del second
    assert block.pins == 0


def test_an_adopted_block_ignores_resets(a):
    block = a.adopt(64)
    a.reset()
    assert block.alive
    del block
    assert a.stats().live_bytes == 0


def test_blocks_do_not_keep_the_arena_object_alive():
    a = Arena("1M")
    x, watch = a.zeros(4), weakref.ref(a)
    pin = a.hold(x)
    del a
    assert watch() is None and not x.any()
    pin.release()


VIEWS = {
    "slice": lambda x: x[1:, ::-1],
    "empty": lambda x: x[4:],
    "bytes": lambda x: x.view("uint8"),
    "broadcast": lambda x: np.broadcast_to(x[0], (9, 4)),
    "windows": lambda x: sliding_window_view(x, 2, axis=0),
    "memoryview": memoryview,
    "frombuffer": lambda x: np.frombuffer(memoryview(x)),
    "masked": np.ma.asarray,
    "flat": lambda x: x.flat,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_every_view_finds_its_block(a, view):
    step = a.empty((4, 4))
    with a.use():
        adopted = np.empty((4, 4), "float32")
    assert a.block_of(view(step)) is step.base
    assert a.block_of(view(adopted)) == a.block_of(adopted) != a.block_of(step)
    assert a.block_of(adopted).ptr == adopted.ctypes.data


def test_view_takes_an_offset_and_strides(a):
    block = a.alloc(64)
    a.view(block, 16, "int32")[:] = range(16)
    assert a.view(block, (2, 2), "int32", 60, (-16, -4)).tolist() == [[15, 14], [11, 10]]
    assert a.view(block, (), "int32", offset_bytes=8) == 2
    assert a.view(block, (0, 99), "int32", 64).size == 0


@pytest.mark.parametrize(
    "layout",
    [
        ((17,), 0, None),
        ((16,), 4, None),
        ((1,), -4, None),
        ((2,), 0, (-4,)),
        ((2,), 0, (61,)),
        ((-1,), 0, None),
        ((2**62, 2**62), 0, None),
        ((3,), 0, (2**62,)),
        ((1,), 2**70, None),
        ((2, 2), 0, (4,)),
        ((1,) * 65, 0, None),
    ],
)
def test_view_stays_inside_its_block(a, layout):
    shape, offset, strides = layout
    with pytest.raises(ValueError, match="view"):
        a.view(a.alloc(64), shape, "float32", offset, strides)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda a: a.alloc(-1), ValueError, "negative"),
        (lambda a: a.alloc(1.5), TypeError, "float"),
        (lambda a: a.alloc(), TypeError, "nbytes"),
        (lambda a: a.alloc(1, nbytes=1), TypeError, "nbytes"),
        (lambda a: a.alloc(1, label=3), TypeError, "label"),
        (lambda a: a.empty((-2, -2)), ValueError, "negative"),
        (lambda a: a.empty((2.5,)), TypeError, "shape"),
        (lambda a: a.empty((2**40, 2**40)), MemoryError, "capacity"),
        (lambda a: a.empty(3, object), TypeError, "pointers"),
        (lambda a: a.array(["a", None]), TypeError, "pointers"),
        (lambda a: a.view(Arena("1M").alloc(1), 1, "uint8"), TypeError, "this arena"),
        (lambda a: a.install("jax"), ValueError, "'numpy' or 'torch'"),
        (lambda a: copy.copy(a), TypeError, "copied"),
        (lambda a: Arena(0), ValueError, "positive"),
        (lambda a: Arena(2**62), MemoryError, "cannot reserve"),
        (lambda a: Arena(device="tpu"), ValueError, "tpu"),
        (lambda a: Arena(on_warning="print"), TypeError, "callable"),
        (lambda a: Arena(posion=True), TypeError, "posion"),
    ],
)
def test_bad_input_names_its_cause_and_leaks_nothing(a, call, error, cause):
    with pytest.raises(error, match=cause):
        call(a)
    assert a.stats().live_bytes == 0


def test_array_copies_any_layout(a):
    source = np.arange(12.0).reshape(3, 4).T[::-1]
    copied = a.array(source)
    assert copied.flags.c_contiguous and copied.dtype == "float64" and (copied == source).all()
    assert a.array(3, "int8").shape == ()


def test_threads_never_share_a_block(a):
    def work(mark):
        for n in range(1, 300):
            x = a.view(a.lease(8 * n), n, "int64")
            with a.pinned(x):
                x[:] = mark
                a.stats()
                assert (x == mark).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert a.stats().offset == 0


def test_an_arena_starts_with_little_address_space():
    script = """
import resource, numpy, arena
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20),) * 2)
first, second = arena.Arena(), arena.Arena()
assert first.zeros(1 << 20).sum() == second.zeros(1 << 20).sum() == 0
assert numpy.empty(200 << 20, "uint8").size
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("512M", 512 << 20),
        ("1.5 GiB", 3 << 29),
        ("2gb", 2 * 10**9),
        (" 64Ki ", 65536),
        ("100 bytes", 100),
        ("100", 100),
        (np.int32(7), 7),
        (2e9, 2 * 10**9),
    ],
)
def test_parse_size(size, nbytes):
    assert parse_size(size) == nbytes


@pytest.mark.parametrize("size", ["", "-1M", "1,5G", "12 parsecs", -1, 0.5, np.nan, True, None])
def test_parse_size_refuses(size):
    with pytest.raises((ValueError, TypeError), match="size"):
        parse_size(size)


def test_format_size():
    sizes = [0, 1023, 1536, (1 << 20) - 1, -(3 << 29)]
    assert list(map(format_size, sizes)) == ["0 B", "1023 B", "1.5 KiB", "1.0 MiB", "-1.5 GiB"]


def test_bfloat16_arrays(a):
    a.poison = True
    x = a.array([1.5, -2, 3] * 64, ml_dtypes.bfloat16, "narrow")
    assert a.view(a.block_of(x), 2, x.dtype, 2, (4,)).tolist() == [-2, 1.5]
    assert a.block_of(x[1:]).nbytes == 2 * x.size and "384 B" in str(a.report())
    assert not a.zeros(3, x.dtype).any() and np.isnan(a.empty(3, x.dtype)).all()
