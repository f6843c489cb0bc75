"""One conformance suite for every library that can allocate in an arena."""

import gc
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from support.host_device import device_arena, on_host

from arena import Arena, ArenaExhausted


@dataclass
class Library:
    name: str
    arena: Callable
    empty: Callable  # n -> n float32 values
    host: Callable  # the library's array -> a NumPy view of it


@pytest.fixture(params=["numpy", "cupy", "torch"])
def lib(request):
    module = pytest.importorskip(request.param)
    arena, host = (device_arena, on_host) if request.param == "cupy" else (Arena, np.asarray)
    return Library(request.param, arena, lambda n: module.empty(n, dtype=module.float32), host)


@pytest.fixture
def a(lib):
    arena = lib.arena("1MiB", poison=True)
    yield arena
    arena.check()


def lands_in(arena, lib):
    before = arena.stats().allocs
    try:
        lib.empty(10)
    except RuntimeError:  # CuPy's own pool, with no GPU
        assert lib.name == "cupy"
    return arena.stats().allocs > before


def test_an_array_lives_as_long_as_its_last_view(lib, a):
    with a.use(lib.name):
        view = lib.empty(1024)[10:20]
    assert a.owns(view) and a.stats().live_bytes == 4096
    del view
    assert a.stats().live_bytes == 0


def test_empty_reads_as_nan_under_poison(lib, a):
    with a.use(lib.name):
        x = lib.empty(100)
    assert np.isnan(lib.host(x)).all()


def test_an_array_outlives_reset_close_and_the_arena(lib):
    a = lib.arena("1MiB", poison=True)
    with a.use(lib.name):
        x = lib.empty(1000)
    lib.host(x)[:] = 3
    a.reset(), a.trim(), a.close()
    with pytest.raises(RuntimeError, match="closed"), a.use(lib.name):
        pass
    del a
    gc.collect()
    assert lib.host(x).sum() == 3000


def test_use_nests_and_restores(lib, a):
    inner = lib.arena("1MiB")
    with a.use(lib.name):
        with pytest.raises(KeyError), inner.use(lib.name):
            assert lands_in(inner, lib) and not lands_in(a, lib)
            raise KeyError
        assert lands_in(a, lib) and not lands_in(inner, lib)
    assert not lands_in(a, lib)


def test_use_is_for_one_thread_and_install_serves_a_pool(lib, a):
    with a.use(lib.name), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(lands_in, a, lib).result()
    with ThreadPoolExecutor(2, initializer=a.install, initargs=(lib.name,)) as pool:
        assert all(map(a.owns, pool.map(lib.empty, [10] * 8)))
    assert not lands_in(a, lib)


def test_another_thread_may_free(lib, a):
    with a.use(lib.name):
        arrays = [lib.empty(100) for _ in range(50)]
    thread = threading.Thread(target=arrays.clear)
    thread.start(), thread.join()
    assert a.stats().offset == 0


def test_a_pin_defers_the_librarys_free(lib, a):
    with a.use(lib.name):
        pin = a.hold(lib.empty(1024)[1:])
    a.reset()
    assert a.stats().deferred_bytes == 4096
    pin.release()
    assert a.stats().live_bytes == 0


def test_past_the_cap_the_loop_goes_on(lib, a):
    with pytest.raises(ArenaExhausted, match=r"cannot allocate 4.0 MiB") as caught, a.use(lib.name):
        lib.empty(1 << 20)
    assert caught.value.request == 4 << 20
    with a.use(lib.name):
        assert a.owns(lib.empty(1 << 10))


def test_a_failed_step_lets_go_of_its_arrays_with_no_collection(lib, a):
    def step():
        held = lib.empty(1 << 17)
        return held, lib.empty(1 << 18)

    gc.disable()
    try:
        try:  # pytest.raises would keep the traceback, and with it the arrays
            with a.use(lib.name):
                step()
        except ArenaExhausted as error:
            message = str(error)
        assert "cannot allocate 1.0 MiB" in message
        assert (a.stats().allocs, a.stats().live_bytes) == (1, 0)
    finally:
        gc.enable()


def test_other_memory_errors_pass_through(lib, a):
    with pytest.raises(MemoryError, match="not ours") as caught, a.use(lib.name):
        raise MemoryError("not ours")
    assert not isinstance(caught.value, ArenaExhausted)
