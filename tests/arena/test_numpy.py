"""What NumPy in particular does to an allocator."""

import contextvars
import multiprocessing
import resource
import runpy
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

from arena import Arena, ArenaExhausted

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/numpy_loop.py"))


@pytest.fixture
def a():
    arena = Arena("1GiB")
    yield arena
    arena.check()


def test_zeros_of_fresh_pages_touches_nothing(a):
    with a.use():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        x = np.zeros(512 << 20, "uint8")
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 20
    assert get_handler_name(x) == "pinarena" and not x[:: 64 << 20].any()


@pytest.mark.parametrize("n", [1, 1000, 1_000_000])
def test_zeros_clears_recycled_bytes(a, n):
    with a.use():
        address = np.full(n, 7.0).ctypes.data
        x = np.zeros(n)
    assert x.ctypes.data == address and not x.any()


def test_resize_grows_in_place_and_moves_only_when_it_must(a):
    with a.use():
        x = np.arange(1000)
        address = x.ctypes.data
        x.resize(100_000, refcheck=False)
        assert x.ctypes.data == address
        in_the_way = np.empty(100_000)
        x.resize(200_000, refcheck=False)
    assert x.ctypes.data > in_the_way.ctypes.data and x.sum() == 499_500


def test_a_refused_resize_leaves_the_array_as_it_was(a):
    with pytest.raises(ArenaExhausted, match=r"cannot allocate 8.0 GiB"), a.use():
        x = np.arange(1000)
        x.resize(1 << 30, refcheck=False)
    assert x.tolist() == list(range(1000))


@pytest.mark.parametrize(
    "make",
    [
        np.zeros,
        np.random.default_rng(0).random,  # Cython adds frames of its own to the traceback
        lambda n: np.fromiter(iter(range(n)), int),
        lambda n: np.argsort(np.empty(n, "int8")),
    ],
)
def test_every_way_that_numpy_reports_a_refusal_is_explained(make):
    with pytest.raises(ArenaExhausted, match=r"capacity 64.0 KiB"), Arena("64KiB").use():
        make(10_000)


def test_odd_requests_leak_nothing(a):
    with a.use():
        assert np.argsort([3, 1, 2]).tolist() == [1, 2, 0]  # frees NULL
        assert np.empty((2, 0)).size == 0
        assert np.fromstring("1 " * 9000, sep=" ").sum() == 9000  # reallocs without the GIL
        assert np.fromiter(iter(range(9000)), int)[-1] == 8999
        assert np.empty(3, object).tolist() == [None] * 3
    assert a.stats().live_bytes == 0


def test_tracemalloc_sees_arrays_as_it_does_without_an_arena(a):
    def traced():
        domain = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return [it.size for it in tracemalloc.take_snapshot().filter_traces([domain]).traces]

    tracemalloc.start()
    try:
        with a.use():
            x = np.zeros(1000)
        x.resize(3000, refcheck=False)
        assert a.owns(x) and traced() == [24_000]
        del x
        assert traced() == []
    finally:
        tracemalloc.stop()


def test_array_takes_the_size_of_a_dtype_from_a_list_and_keeps_no_block_if_it_fails(a):
    with pytest.raises(ValueError, match="could not convert"):
        a.array(np.array(["x"]), "float32")
    assert a.stats().live_bytes == 0
    assert a.array([1.5, 10.25], str).tolist() == ["1.5", "10.25"]


def test_a_large_arena_asks_for_huge_pages(a):
    address = a.alloc(8 << 20).ptr + (4 << 20)
    flags, inside = [], False
    for first, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not first.endswith(":"):
            start, end = (int(bound, 16) for bound in first.split("-"))
            inside = start <= address < end
        elif inside and first == "VmFlags:":
            flags = rest
    assert ("hg" in flags) == Path("/sys/kernel/mm/transparent_hugepage").exists()


def test_use_belongs_to_its_asyncio_task(a):
    other_task = contextvars.copy_context()
    with a.use():
        assert a.owns(np.empty(1)) and not a.owns(other_task.run(np.empty, 1))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_compute_on_the_arena(a):
    with a.use(), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(get_handler_name) == "pinarena"
        assert pool.apply(np.arange, (1000,)).sum() == 499_500


def test_exit_with_live_arrays_and_a_busy_thread():
    script = """
import threading, numpy as np, arena
a = arena.Arena(poison=True)
a.install()
cycle = [np.ones(1000), a.hold(a.empty(3))]
cycle.append(cycle)
started = threading.Event()
def churn():
    a.install()
    while True:
        np.sort(np.ones(100_000))
        started.set()
threading.Thread(target=churn, daemon=True).start()
started.wait()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("resets", [False, True])
def test_the_footprint_stays_flat_under_varying_shapes(a, resets):
    marks = []
    x, target = EXAMPLE["make_batch"](256, 16)
    with a.use():
        model = EXAMPLE["Model"](16)
        for batch in np.random.default_rng(0).integers(1, 256, 1000).tolist():
            model.train_step(a.array(x[:batch]) if resets else x[:batch], target[:batch])
            if resets:
                a.reset()
            marks.append(a.stats().high_water)
    assert marks[-1] <= 1.1 * marks[200] and marks[-1] <= 1.3 * a.stats().live_high_water


def test_the_example_trains_the_same_on_a_poisoned_arena():
    def losses():
        model, batch = EXAMPLE["Model"](16), EXAMPLE["make_batch"](64, 16)
        return [model.train_step(*batch) for _ in range(10)]

    expected = losses()
    with Arena(poison=True).use():
        assert losses() == pytest.approx(expected, rel=1e-5)  # BLAS may round by alignment
    assert expected[-1] < expected[0]


def test_use_leaves_numpys_error_state_as_it_was():
    outside = np.geterr()
    with (
        np.errstate(divide="raise"),
        Arena().use(),
        pytest.raises(FloatingPointError, match="divide by zero"),
    ):
        np.ones(1) / 0
    assert np.geterr() == outside
