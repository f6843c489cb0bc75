"""Runs a training loop for long, and fails if anything that it uses keeps growing.

Resident memory moves in pages, and a small leak first fills the gaps of the heap. So it also reads
the bytes that malloc has handed out, and the number of Python's own blocks.
"""

import ctypes
import gc
import os
import resource
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

from support.models import assert_clean

from graph.compile.plan import cache

SHAPES, MODES = 40, 4
"""A round has more shapes than a cache has plans."""
ROUNDS, WARM_UP = 20, 5
PLANTED_BYTES = 32

_libc = ctypes.CDLL(None)
_clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


class Usage(NamedTuple):
    resident_bytes: float
    malloc_bytes: float
    python_blocks: float
    arena_high_water: float
    open_files: float
    threads: float


ALLOWED_PER_STEP = Usage(16, 4, 0.01, 0, 0, 0)


def usage(arena):
    gc.collect()
    _clear_caches()  # Python's cache of attributes fills very slowly
    _libc.mallinfo2.restype = _MallocInfo
    heap = _libc.mallinfo2()
    return Usage(
        int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(),
        heap.uordblks + heap.hblkhd,
        sys.getallocatedblocks(),
        arena.stats().high_water,
        len(os.listdir("/proc/self/fd")),
        len(os.listdir("/proc/self/task")),
    )


def growth_per_step(samples, steps_between):
    """From the highest of the first few samples to the lowest of the last few, since a leak raises
    them all and the allocator's noise does not."""
    few = max(len(samples) // 5, 1)
    steps = (len(samples) - 2 * few + 1) * steps_between
    return Usage(*[(min(it[-few:]) - max(it[:few])) / steps for it in zip(*samples)])


def leaking(growth):
    return [name for name, it, most in zip(Usage._fields, growth, ALLOWED_PER_STEP) if it > most]


def plant_leak():
    _libc.malloc(PLANTED_BYTES - 8)  # malloc adds a header


def turn(index, steps):
    """The shape and the mode of a step of a round. Each shape has its stretch of the round, and
    shape 0 comes between the others in every mode."""
    if index % 25 < 5:
        return 0, index // 25 % MODES
    shape = 1 + index * SHAPES // steps
    return shape, shape % MODES


@contextmanager
def counting_calls(owner, name):
    """Unlike a mock, it keeps nothing of a call."""
    original, count = getattr(owner, name), [0]

    def counted(*args, **kwargs):
        count[0] += 1
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, counted):
        yield count


def run_round(loop, number, steps, after_step=lambda: None):
    for index in range(steps):
        loop.step(number * steps + index, *turn(index, steps))
        after_step()
    assert_clean(loop.arena)
    return usage(loop.arena)


def soak(title, make_loop, planner, steps=100_000):
    """`make_loop(folder)` gives an object with an `arena` and a `step(count, shape, mode)`.
    `planner` is the class and the name of the method that makes its plans."""
    each = steps // ROUNDS
    # A cache makes more room for shapes that it remembers dropping, and would then drop no more.
    forgetful = mock.patch.object(cache, "_MAX_DROPPED", 1)
    with forgetful, TemporaryDirectory() as folder, counting_calls(*planner) as plans:
        loop = make_loop(Path(folder))
        for number in range(WARM_UP):
            run_round(loop, number, each)
        warm_plans = plans[0]
        samples = [run_round(loop, number, each) for number in range(WARM_UP, ROUNDS)]
        remade, growth = plans[0] - warm_plans, growth_per_step(samples, each)
        print(f"{title}: {steps:,} steps and {plans[0]:,} plans")
        for name, column, rate in zip(Usage._fields, zip(*samples), growth):
            print(f"  {name:17}{column[0]:>13,} warm{column[-1]:>13,} last{rate:>+9.3f} a step")
        assert not leaking(growth), f"these grow: {leaking(growth)}, in {samples}"
        assert remade >= cache.MAX_PLANS * (ROUNDS - WARM_UP) // 8, "too few plans were replaced"
        planted = [samples[-1], run_round(loop, ROUNDS, each, plant_leak)]
        found = leaking(growth_per_step(planted, each))
        assert "malloc_bytes" in found, "a planted leak was missed"
        print(f"  a planted leak of {PLANTED_BYTES} bytes a step shows in {', '.join(found)}")
