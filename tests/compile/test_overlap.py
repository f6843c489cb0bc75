"""Independent launches run side by side, and many threads give the bits of one."""

import numpy as np
import pytest
from support.models import assert_same_bits, tiny_gpt, tokens, weights
from support.plans import assert_sound

from arena import Arena
from graph import BudgetError, optim
from graph.compile.plan import Plan
from graph.compile.plan.scratch import sized
from graph.engines import instructions as op
from graph.engines.errors import BadIndexError
from graph.engines.launch import Launch
from graph.engines.native import NativeEngine
from graph.engines.tensor import Tensor

SIDE = 96
ROOM = SIDE * SIDE


class Memory:
    """Squares of random numbers, end to end in one buffer."""

    def __init__(self):
        self.engine = NativeEngine(Arena("4MiB"))
        values = np.random.default_rng(0).normal(size=12 * ROOM).astype("float32")
        self.all = self.engine.memory.upload(values)

    def square(self, at):
        return Tensor(self.all.buffer, round(at * ROOM), (SIDE, SIDE), (SIDE, 1), self.all.dtype)

    def copy(self, out, x):
        return Launch("accumulate", (self.square(out),), (self.square(x),), (False,))

    def lookup(self, out, row, label):
        ids = self.engine.memory.upload(np.full(SIDE, row))
        return Launch("embedding", (self.square(out),), (ids, self.square(0)), label=label)

    def values(self):
        return self.engine.memory.download(self.all)


def replay_of(launches, threads=2):
    code = op.Assembler()
    for it in launches:
        code.launch(it) if isinstance(it, Launch) else code.add(it)
    return code.finish(threads, None)


def stages(launches, threads=2):
    return [(at, count) for at, count, *_ in replay_of(launches, threads).stages()]


@pytest.mark.parametrize(
    ("out", "x", "overlaps"),
    [
        (3, 4, True),
        (3, 0, True),  # both read one input
        (3, 2, False),  # it reads the result of the first
        (0, 4, False),  # it writes over the input of the first
        (3 - 1 / ROOM, 4, False),  # the two results share one element
        (1, 4, True),
    ],
)
def test_launches_overlap_unless_one_writes_a_byte_of_the_other(out, x, overlaps):
    m = Memory()
    assert stages([m.copy(2, 0), m.copy(out, x)]) == [(0, 2)] * overlaps


def test_a_commit_or_a_single_thread_keeps_launches_apart():
    m = Memory()
    first, second = m.copy(1, 0), m.copy(3, 2)
    assert stages([first, second]) == [(0, 2)]
    assert stages([first, second], threads=1) == stages([first, op.COMMIT, second]) == []


def test_launches_that_share_scratch_do_not_overlap():
    m = Memory()

    def ranking(scratch):
        indices = m.engine.memory.upload(np.zeros((1, ROOM, 1), np.int64))
        x = Tensor(m.all.buffer, 0, indices.shape, indices.strides, m.all.dtype)
        it = sized(Launch("sort", (indices,), (x,), (False, False)), m.engine, (2, None))
        it.scratch.buffer = scratch
        return it

    one, other = (m.engine.arena.lease(1 << 20, "scratch") for _ in range(2))
    assert stages([ranking(one), ranking(other)]) == [(0, 2)]
    assert stages([ranking(one), ranking(one)]) == []


def test_nothing_runs_after_the_first_launch_that_fails():
    m = Memory()
    code = [m.copy(1, 0), m.lookup(2, SIDE, "first"), m.lookup(3, -7, "second"), m.copy(4, 0)]
    assert stages(code) == [(0, 2)]
    before = m.values().reshape(-1, ROOM)
    with pytest.raises(BadIndexError, match=f"first.*{SIDE}"):
        replay_of(code).run([], ())
    after = m.values().reshape(-1, ROOM)
    assert_same_bits([after[1], after[3:]], [before[0], before[3:]])


def train(threads, budget=None):
    g = tiny_gpt(width=96, context=48, dropout=0.1)
    g.engine.threads = threads
    step = g.compile(optim.AdamW(g.parameters()), memory_budget=budget)
    return step, [*(step(**tokens(i, batch=9, time=45)) for i in range(2)), *weights(g)]


def overlapped(step):
    return sum(count for _, count, *_ in step._latest.bound[0].__self__.stages())


@pytest.mark.parametrize("threads", [2, 16, 64])
def test_a_step_that_overlaps_has_the_bits_of_one_thread(threads):
    step, results = train(threads)
    assert overlapped(step) >= 6
    assert_sound(step.plan)
    assert_same_bits(results, train(1)[1])


def test_buffers_move_apart_within_the_same_peak(monkeypatch):
    spread = train(2)[0]
    monkeypatch.setattr(Plan, "spread_out", lambda plan, threads: plan)
    packed = train(2)[0]
    assert overlapped(spread) > overlapped(packed)
    assert spread.plan.peak_bytes <= packed.plan.peak_bytes


def test_the_scratch_of_many_threads_fits_the_least_budget_of_one():
    with pytest.raises(BudgetError) as refusal:
        train(1, 1)
    least, expected = refusal.value.least_bytes, train(1)[1]
    for threads in (16, 64):
        step, results = train(threads, least)
        assert step.plan.peak_bytes <= least
        assert max(it.machine[0] for it in step.plan.trace.instructions if it.machine) == threads
        assert_sound(step.plan)
        assert_same_bits(results, expected)


def test_a_large_batch_is_copied_whole_by_several_threads():
    m, batch = Memory(), np.arange(12 * ROOM - 5, dtype="float32")
    code = op.Assembler()
    code.transfer(op.LOAD, 0, Tensor(m.all.buffer, 2, batch.shape, (1,), m.all.dtype))
    expected = m.values()
    expected[2:-3] = batch
    code.finish(16, None).run([], (batch,))
    assert_same_bits(m.values(), expected)
