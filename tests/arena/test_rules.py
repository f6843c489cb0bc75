"""The eight rules of the arena."""

import gc
import os
import pickle
import resource

import numpy as np
import pytest

from arena import POISON, Arena, ArenaExhausted, ArenaWarning, StaleBlockError


@pytest.fixture
def heard():
    return []


@pytest.fixture
def a(heard):
    arena = Arena("64MiB", poison=True, on_warning=heard.append)
    yield arena
    arena.check()


def is_poison(x):
    return bool((np.frombuffer(x, np.uint32) == POISON).all())


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize()


class TestPlacement:
    def test_blocks_are_aligned_and_rounded(self, a):
        blocks = [a.alloc(n) for n in (0, 1, 64, 65)]
        assert [b.nbytes for b in blocks] == [64, 64, 64, 128]
        assert [b.offset for b in blocks] == [0, 64, 128, 192]
        assert all(b.ptr % 64 == 0 for b in blocks)

    def test_the_best_hole_is_taken_before_the_offset_moves(self, a):
        large, _, small, _ = (a.alloc(n) for n in (8192, 64, 1024, 64))
        a.free(small)
        a.free(large)
        assert a.alloc(1000).offset == small.offset
        assert a.alloc(2000).offset == large.offset

    def test_neighbours_merge_and_the_top_rewinds(self, a):
        blocks = [a.alloc(640) for _ in range(4)]
        for i in (0, 2, 1):
            a.free(blocks[i])
        merged = a.alloc(3 * 640)
        assert merged.offset == 0
        a.free(merged)
        a.free(blocks[3])
        assert (a.stats().offset, a.stats().high_water) == (0, 4 * 640)

    def test_a_step_block_outlives_its_python_object(self, a):
        a.empty(16)
        assert a.stats().live_bytes == 64

    def test_no_reset_touches_an_adopted_block(self, a, heard):
        with a.use():
            x = np.arange(100.0)
        a.reset()
        a.free(x)
        assert "adopted" in heard.pop()
        assert x.sum() == 4950
        del x
        assert a.stats().live_bytes == 0


class TestPinsAreCounted:
    def test_a_block_survives_until_its_last_unpin(self, a):
        x = a.array([1.0, 2.0])
        assert a.pin(x) and a.pin(x[1:])
        a.unpin(x[::-1])
        a.reset()
        assert x.tolist() == [1, 2]
        a.unpin(x)
        a.reset()
        assert is_poison(x)

    @pytest.mark.parametrize("x", [np.ones(3), 1.5, None, "text", [1], Arena("1M").empty(3)])
    def test_foreign_memory_is_a_no_op(self, a, heard, x):
        assert a.pin(x) is False and a.hold(x) is None and not a.owns(x)
        a.unpin(x)
        a.free(x)
        with a.pinned(x):
            assert not heard and a.stats().pinned_bytes == 0

    def test_unpinning_at_zero_warns(self, a, heard):
        a.unpin(a.alloc(1, "lonely"))
        assert "'lonely'" in heard[0] and "not pinned" in heard[0]

    def test_the_default_warning_points_at_the_caller(self):
        a = Arena("1M")
        with pytest.warns(ArenaWarning, match="is not pinned") as caught:
            a.unpin(a.alloc(1))
        assert caught[0].filename == __file__

    def test_pinned_unpins_after_an_exception(self, a):
        with pytest.raises(KeyError), a.pinned(a.empty(4)):
            assert a.stats().pinned_bytes == 64
            raise KeyError
        assert (a.stats().pinned_bytes, a.stats().pinned_high_water) == (0, 64)


class TestResetRaisesTheFloor:
    def test_the_offset_rewinds_to_the_highest_survivor(self, a):
        below, kept, above = (a.alloc(64) for _ in range(3))
        a.pin(kept)
        a.reset()
        assert (below.alive, kept.alive, above.alive) == (False, True, False)
        assert a.stats().floor == a.stats().offset == 128
        assert a.epoch == a.stats().epoch == 1

    def test_the_boundary_exempts_only_what_is_alive_then(self, a):
        weights = a.alloc(64)
        a.mark_step_boundary()
        later = a.alloc(64)
        for _ in range(3):
            a.reset()
        assert weights.alive and not later.alive and a.stats().floor == 64

    def test_step_resets_after_an_exception(self, a):
        with pytest.raises(KeyError), a.step():
            block = a.alloc(1)
            raise KeyError
        assert not block.alive


class TestRetention:
    def test_killed_bytes_under_the_floor_wait_for_one_reset(self, a):
        killed, freed, kept = a.empty(16), a.alloc(64), a.alloc(64)
        killed[:] = 1
        a.free(freed)
        a.pin(kept)
        a.reset()
        assert is_poison(killed)
        assert (a.stats().retained_bytes, a.stats().free_bytes) == (64, 64)
        assert [a.lease(64).offset, a.lease(128).offset] == [64, 192]
        a.reset()
        assert a.stats().retained_bytes == 0 and a.alloc(128).offset == 0

    def test_retain_keeps_every_killed_byte(self, a):
        x = a.zeros(100)
        a.reset(retain=True)
        a.zeros(100)
        assert is_poison(x)
        assert (a.stats().floor, a.stats().retained_bytes) == (0, 448)

    def test_a_sliding_pin_levels_off_near_twice_the_peak(self, a):
        pin = None
        for _ in range(2000):
            pin = a.hold([a.alloc(1024) for _ in range(10)][-1])
            a.reset()
        assert pin and a.stats().high_water <= 2.2 * 10 * 1024


class TestDeferredFrees:
    def test_the_last_unpin_poisons_and_frees(self, a):
        x = a.zeros(16)
        a.pin(x), a.pin(x), a.free(x), a.unpin(x)
        assert not x.any() and a.stats().deferred_bytes == 64 and a.lease(64).offset == 64
        a.unpin(x)
        assert is_poison(x) and a.stats().offset == a.stats().deferred_bytes == 0

    @pytest.mark.parametrize("exempt", [False, True])
    def test_reset_drops_them(self, a, exempt):
        block = a.alloc(64)
        if exempt:
            a.mark_step_boundary()
        a.pin(block), a.free(block), a.reset(), a.unpin(block)
        assert block.alive and a.stats().deferred_bytes == 0
        a.reset()
        assert not block.alive

    def test_reset_never_drops_an_adopted_one(self, a):
        with a.use():
            pin = a.hold(np.empty(8))
        a.reset()
        assert a.stats().deferred_bytes == 64
        pin.release()
        assert a.stats().live_bytes == 0


class TestDeadHandles:
    def test_a_stale_free_spares_the_new_block_at_its_address(self, a, heard):
        old = a.empty(16)
        a.reset()
        new = a.zeros(16)
        assert new.ctypes.data == old.ctypes.data
        a.free(old)
        assert not new.any() and a.alloc(64).offset == 64
        assert a.stats().stale_frees == 1 and not heard

    @pytest.mark.parametrize("pinned", [False, True])
    def test_a_double_free_warns(self, a, heard, pinned):
        block = a.alloc(64)
        pin = a.hold(block) if pinned else None
        a.free(block)
        other = a.alloc(64)
        a.free(block)
        assert "double free" in heard[0] and other.alive
        assert block.alive == bool(pin)

    @pytest.mark.parametrize("call", [Arena.pin, Arena.hold, Arena.pinned])
    def test_pinning_a_dead_block_raises(self, a, call):
        x = a.empty(4, label="logits")
        a.reset()
        a.alloc(64)
        with pytest.raises(StaleBlockError, match=r"logits.*reset"):
            call(a, x[1:])
        assert a.stats().pinned_bytes == 0


class TestPoison:
    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
    def test_new_and_dead_bytes_are_nan(self, a, dtype):
        x = a.empty(40, dtype)
        assert np.isnan(x).all()
        x[:] = 0
        a.free(x)
        assert np.isnan(x).all() and a.stats().poison_fills == 2

    def test_it_is_nan_as_bfloat16_and_a_wild_index(self, a):
        assert np.isnan((a.empty(2, "uint16").astype("uint32") << 16).view("float32")).all()
        assert a.empty(1, "int32")[0] > 2**30 and a.empty(1, "int64")[0] > 2**62

    def test_off_means_no_fills(self, a):
        a.poison = False
        x = a.array([7.0] * 8)
        a.reset()
        a.free(a.empty(8, "float64"))
        assert (x == 7).all() and a.stats().poison_fills == 0

    def test_zeros_clears_recycled_bytes(self, a):
        a.free(a.empty(1000))
        assert not a.zeros(2000).any()


class TestExhaustion:
    def test_the_error_explains_and_the_arena_goes_on(self):
        a = Arena(4096)
        first, _, third, _ = (a.alloc(1024, name) for name in ("a", "cache", "b", "cache"))
        a.free(first), a.free(third)
        with pytest.raises(ArenaExhausted, match=r"(?s)2048 bytes.*cache.*one piece") as caught:
            a.alloc(2048)
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, MemoryError)
        assert (error.request, error.capacity, error.free_bytes) == (2048, 4096, 2048)
        assert (error.retained_bytes, error.largest_hole) == (0, 1024)
        assert error.holders == (("cache", 2048),)
        assert a.alloc(1024).alive

    def test_a_tail_too_short_for_a_block_is_not_blamed_on_holes(self):
        with pytest.raises(
            ArenaExhausted, match=r"cannot allocate 65 B .* capacity 100 B"
        ) as caught:
            Arena(100).alloc(65)
        assert "one piece" not in str(caught.value)

    def test_a_full_arena_finds_the_only_hole_that_fits(self):
        sizes = [4096 * 64 + 64] + [4096 * 64] * 10  # all in one bin
        a = Arena(sum(sizes) + 64 * len(sizes))
        for block, _ in [(a.alloc(size), a.alloc(64)) for size in sizes]:
            a.free(block)
        assert a.alloc(sizes[0]).offset == 0

    @pytest.mark.parametrize("nbytes", [2**40, 2**63 - 1, 2**64, 10**400])
    def test_absurd_sizes(self, a, nbytes):
        with pytest.raises(ArenaExhausted, match=r"cannot allocate (1.0 TiB|2\*\*\d+ B or more)"):
            a.alloc(nbytes)


class TestNoSegfaults:
    def test_an_array_outlives_close_and_the_arena(self):
        a = Arena()
        x = a.array(np.arange(10_000))
        a.close()
        with pytest.raises(RuntimeError, match="closed"):
            a.alloc(1)
        a.reset()
        del a
        gc.collect()
        assert x[-1] == 9999

    def test_trim_returns_pages_and_spares_live_blocks(self):
        a = Arena()
        hole, kept, top = (a.empty(16 << 20, "uint8") for _ in range(3))
        hole[:] = kept[:] = top[:] = 1
        a.free(hole), a.free(top)
        before = resident_bytes()
        assert a.trim() == 32 << 20
        assert before - resident_bytes() > 30 << 20
        assert kept.all() and not top.any() and not a.zeros(32 << 20, "uint8").any()
        a.check()

    @pytest.mark.filterwarnings("ignore:.*fork")
    def test_a_forked_child_has_its_own_copy(self, a):
        x = a.array([1.0, 2.0])
        pid = os.fork()
        if pid == 0:
            try:
                inherited = x.tolist() == [1, 2]
                a.reset(), a.check()
                os._exit(0 if inherited and a.alloc(1).offset == 0 else 1)
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        assert x.tolist() == [1, 2]


@pytest.mark.parametrize(("poison", "returned"), [(False, 16 << 20), (True, 0)])
def test_trim_counts_retained_pages_unless_they_must_keep_their_poison(poison, returned):
    a = Arena(poison=poison)
    killed = a.array(np.ones(4 << 20, "float32"))
    with a.pinned(a.alloc(64)):
        a.reset()
        assert a.trim() == returned
    assert np.isnan(killed).all() if poison else not killed.any()
