"""Fails a training step at each place in turn, beside a twin that makes only the calls that
succeeded. No pin may stay, and the two must have the same bits then and after the next step.

A *run* is what is swept. It has an `arena`, a `state()` that lists its arrays, and `calls(seed)`,
which lists the calls of one step, such as forward, backward and the update.
"""

import gc
import itertools
from contextlib import ExitStack, contextmanager
from unittest import mock

from support.fuse import Fuse
from support.models import assert_clean

from arena import Arena, ArenaExhausted
from graph import Node
from graph.core.context import Context
from graph.engines.memory import Memory
from graph.engines.native import NativeEngine

KINDS = ALLOCATIONS, NODES, LAUNCHES = "allocations", "nodes", "launches"
FUSES = {kind: Fuse() for kind in KINDS}
WARM_UP = 3


class Injected(Exception):
    pass


def raise_in_turn(kind):
    if FUSES[kind].tick():
        raise (MemoryError if kind == ALLOCATIONS else Injected)("injected")


def failing(kind, function):
    return lambda *args, **kwargs: raise_in_turn(kind) or function(*args, **kwargs)


def with_failing_allocations(arena):
    """The object is changed and not its class, since a subclass would get unfused plans."""

    def exhausting(allocate):
        return lambda n, label=None: allocate(arena, 2**60 if fuse.tick() else n, label)

    fuse = FUSES[ALLOCATIONS]
    arena.lease, arena.adopt = exhausting(Arena.lease), exhausting(Arena.adopt)
    arena.hold = failing(ALLOCATIONS, arena.hold)
    return arena


class FailingLaunches(NativeEngine):
    """A replay has no nodes left to fail, but it calls this for each launch of each."""

    def launch(self, *args):
        raise_in_turn(LAUNCHES)
        super().launch(*args)


class Trap(Node):
    """It passes values and gradients on, and may fail once it has saved."""

    def forward(self, x):
        self.save_for_backward(self.empty(1))
        raise_in_turn(NODES)
        return x

    def backward(self, grad, x):
        raise_in_turn(NODES)
        return (grad,)

    def vjp(self, grad, x):
        return (grad,)

    def infer(self, x):
        return x.shape, x.dtype


@contextmanager
def injecting():
    """Every node that is walked or recorded may fail, and so may every lasting array."""
    places = (Context, "forward", NODES), (Context, "backward", NODES)
    with ExitStack() as stack:
        for owner, name, kind in (*places, (Memory, "persistent", ALLOCATIONS)):
            stack.enter_context(mock.patch.object(owner, name, failing(kind, getattr(owner, name))))
        yield


def bits_of(run):
    arrays = run.state()
    assert not any((it != it).any() for it in arrays), "the state has a NaN, as poison would leave"
    return [it.tobytes() for it in arrays]


def take_step(run, seed, stop=None):
    for call in run.calls(seed)[:stop]:
        call()
    return bits_of(run)


def _calls_before_failure(run, seed, fuse, place):
    """None if they all succeeded. Also whether the fault happened."""
    calls, done = run.calls(seed), 0
    fuse.left = place
    try:
        for call in calls:
            call()
            done += 1
    except (Injected, MemoryError, ArenaExhausted):
        assert fuse.left < 0
        assert_clean(run.arena)  # while the traceback is still alive
        return done, True
    finally:
        blown, fuse.left = fuse.left < 0, -1
    return None, blown


def _follow(run, seed, done):
    """The state after the calls that were done, and after a whole step more."""
    return take_step(run, seed, done), take_step(run, seed)


def sweep(make_run, kind, first_step, stride=1):
    """Returns how many faults it injected. With `first_step`, each one gets a new run."""
    expected, run, twin = {}, make_run(), make_run()
    for seed in range(0 if first_step else WARM_UP):
        take_step(run, seed), take_step(twin, seed)
    for faults, place in enumerate(itertools.count(0, stride)):
        seed = 0 if first_step else WARM_UP + faults
        run = make_run() if first_step and place else run
        done, blown = _calls_before_failure(run, seed, FUSES[kind], place)
        if not blown:
            run.check_path()
            return faults
        if not first_step:
            expected[done] = _follow(twin, seed, done)
        elif done not in expected:
            expected[done] = _follow(twin := make_run(), seed, done)
        try:
            assert bits_of(run) == expected[done][0], "the failed call changed the state"
            assert take_step(run, seed) == expected[done][1], "the next step has other bits"
            assert_clean(run.arena)
            if run.arena.stats().live_bytes > twin.arena.stats().live_bytes:
                gc.collect()
                assert run.arena.stats().live_bytes <= twin.arena.stats().live_bytes
        except AssertionError as error:
            error.add_note(f"{kind}: number {place} failed, after {done} calls")
            raise


def sweep_all(paths, stride=1):
    """`paths` gives, by name, a function that makes a run and a list of `(kind, first_step)`."""
    totals = dict.fromkeys(KINDS, 0)
    with injecting():
        for name, (make_run, sweeps) in paths.items():
            print(f"{name:44}", end="")
            for kind, first_step in sweeps:
                faults = sweep(make_run, kind, first_step, stride)
                print(f"{faults:5} {kind}{' (first step)' * first_step}", end="")
                assert faults, "no fault was injected"
                totals[kind] += faults
            print()
    print("failed in turn:", ", ".join(f"{count:,} {kind}" for kind, count in totals.items()))
    return totals
