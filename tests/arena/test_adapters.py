"""One conformance suite for every library that can allocate in an arena."""

import asyncio
import contextvars
import gc
import pickle
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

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
    error: type  # what the library raises when it has no memory


@pytest.fixture(params=["numpy", "cupy", "torch"])
def lib(request):
    module = pytest.importorskip(request.param)
    arena, host = (device_arena, on_host) if request.param == "cupy" else (Arena, np.asarray)
    errors = module.cuda.memory if request.param == "cupy" else module
    error = getattr(errors, "OutOfMemoryError", MemoryError)
    return Library(request.param, arena, partial(module.empty, dtype=module.float32), host, error)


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


def test_an_install_inside_a_with_ends_with_it(lib, a):
    b = lib.arena("1MiB")
    with a.use(lib.name):
        b.install(lib.name)
        b.install(lib.name)
        assert lands_in(b, lib)
    assert not lands_in(a, lib) and not lands_in(b, lib)


def test_each_asyncio_task_has_its_own_arena_and_nothing_stays(lib, a):
    b = lib.arena("1MiB")

    async def task(arena, turns):
        seen = []
        with arena.use(lib.name):
            for _ in range(turns):
                await asyncio.sleep(0)
                seen.append(arena.owns(lib.empty(10)))
        return seen

    async def bystander():
        await asyncio.sleep(0)
        return lands_in(a, lib) or lands_in(b, lib)

    async def main():
        return await asyncio.gather(task(a, 2), task(b, 4), bystander())

    assert asyncio.run(main()) == [[True] * 2, [True] * 4, False]
    assert not lands_in(a, lib) and not lands_in(b, lib)


def test_a_task_keeps_the_arena_under_which_it_was_made(lib, a):
    with a.use(lib.name):
        task = contextvars.copy_context()
    assert task.run(lands_in, a, lib) and not lands_in(a, lib)


def suspended_in(arena, lib):
    def generator():
        with arena.use(lib.name):
            yield

    started = generator()
    next(started)
    return started


def test_blocks_may_end_out_of_order(lib, a):
    b = lib.arena("1MiB")
    first, second = suspended_in(a, lib), suspended_in(b, lib)
    first.close()
    assert lands_in(b, lib)
    second.close()
    assert not lands_in(a, lib) and not lands_in(b, lib)


def test_a_block_may_end_in_another_thread(lib, a):
    generator = suspended_in(a, lib)
    assert lands_in(a, lib)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(generator.close).result()
    assert not lands_in(a, lib)


def test_a_route_keeps_its_arena_alive_and_an_array_does_not(lib):
    def install():
        arena = lib.arena("1MiB")
        arena.install(lib.name)
        return weakref.ref(arena)

    context = contextvars.Context()
    first = context.run(install)
    x = context.run(lib.empty, 10)
    gc.collect()
    assert first().owns(x)
    second = context.run(install)
    assert first() is None and second() is not None
    del context
    assert second() is None


def test_cupy_gets_its_own_allocator_back():
    cuda = pytest.importorskip("cupy").cuda
    theirs = cuda.MemoryPointer(cuda.UnownedMemory(512, 512, None, device_id=0), 0)
    with cuda.using_allocator(outer := lambda nbytes: theirs):
        with pytest.raises(ArenaExhausted, match="cannot allocate"), device_arena("1MiB").use():
            assert contextvars.Context().run(cuda.alloc, 2 << 20) is theirs
            cuda.alloc(2 << 20)
        assert cuda.get_allocator() is outer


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


def test_a_refusal_is_the_librarys_own_error_too_and_pickles(lib, a):
    with pytest.raises(lib.error, match="cannot allocate 8") as caught, a.use(lib.name):
        with pytest.raises(lib.error, match=r"4194304 bytes|4.00 MiB"):
            lib.empty(1 << 20)
        lib.empty(1 << 21)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, lib.error) and isinstance(copy, ArenaExhausted)
    assert (copy.request, str(copy)) == (8 << 20, str(caught.value))


def test_your_own_error_stays_yours_after_a_refusal(lib, a):
    own = lib.error(1, 2, 3)

    def fail():
        raise own

    for action in (fail, partial(bytearray, 1 << 60)):
        with pytest.raises((lib.error, MemoryError)) as caught, a.use(lib.name):
            with suppress(lib.error):
                lib.empty(1 << 20)
            action()
        assert not isinstance(caught.value, ArenaExhausted)


def test_only_the_arena_that_refused_explains(lib, a):
    inner = lib.arena("2MiB")
    with pytest.raises(ArenaExhausted, match=r"capacity 1.0 MiB"), a.use(lib.name):
        outer = contextvars.copy_context()
        with inner.use(lib.name):
            with suppress(lib.error):
                lib.empty(1 << 20)
            outer.run(lib.empty, 1 << 20)


def test_the_figures_are_those_of_the_refusal_whatever_follows_it(lib, a):
    pool = ThreadPoolExecutor(1, initializer=a.install, initargs=(lib.name,))
    with pool, pytest.raises(ArenaExhausted, match="full") as caught, a.use(lib.name):
        held = [lib.empty((1 << 17) + 128)]
        try:
            lib.empty(1 << 17)
        finally:
            held.clear()
            assert isinstance(pool.submit(lib.empty, 1 << 20).exception(), lib.error)
    error = caught.value
    assert (error.request, error.free_bytes, error.largest_hole) == (524288, 523776, 523776)


def test_a_refusal_in_a_pool_is_explained_where_it_arrives(lib, a):
    pool = ThreadPoolExecutor(1, initializer=a.install, initargs=(lib.name,))
    with pool, pytest.raises(ArenaExhausted, match=r"cannot allocate 4.0 MiB"), a.use(lib.name):
        pool.submit(lib.empty, 1 << 20).result()
