"""What a scan plans, pins and keeps, as its length grows."""

import sys

import numpy as np
import pytest
from support.plans import assert_sound

from arena import Arena
from graph import BudgetError, Builder, Node, Parameter, checkpoint, nn, ops, optim, scan
from graph.loops.iteration import Iteration


def wide(xs, w):
    """Its state is much larger than its inputs, so its saves are nearly all of its memory."""
    return scan(lambda h, x: (ops.tanh(h * w + x), None), w, xs)[0].sum()


def build(wrap=lambda f, *values: f(*values), arena=None):
    b, w = Builder(arena), Parameter(np.linspace(-1, 1, 1024, dtype="float32"))
    return b.build(wrap(wide, b.input("xs"), w))


def sequence(count):
    return np.sin(np.arange(count, dtype="float32"))


def test_the_body_is_planned_once_for_every_length(monkeypatch):
    plans, plan = [], Iteration.__init__
    monkeypatch.setattr(Iteration, "__init__", lambda *args: plans.append(plan(*args)))
    g = build()
    step, sizes = g.compile(optim.SGD(g.parameters())), set()
    for count in [*range(1, 50), 2000]:
        g.forward(sequence(count))
        g.backward()
        step(sequence(count))
        sizes.add(len(step.plan.trace.instructions))
    assert len(plans) == 2  # with gradients and without
    assert len(sizes) == 1


def test_no_python_runs_for_an_iteration():
    def calls(count):
        g, xs, events = build(), sequence(count), []
        step = g.compile(backward=True)
        for record in False, False, False, True:
            sys.setprofile((lambda *event: events.append(event[1])) if record else None)
            try:
                g.forward(xs)
                g.backward()
                step(xs)
            finally:
                sys.setprofile(None)
        return len(events)

    assert calls(5) == calls(50)


def test_each_iteration_pins_a_block_until_backward():
    arena = Arena()
    g = build(arena=arena)
    for _ in range(3):  # walked, recorded and replayed
        g.forward(sequence(9))
        (saves,) = g.report().nodes
        assert (saves.node, saves.blocks, saves.nbytes) == ("scan#0", 9, 9 * 2 * 4096)
        assert arena.stats().pinned_bytes == saves.nbytes
        g.backward()
        arena.assert_unpinned()


def test_a_custom_node_sees_the_later_iterations_released():
    pinned = []

    class Watch(Node):
        def infer(self, x):
            return x

        def forward(self, x):
            return x

        def backward(self, grad, x):
            pinned.append(b.arena.stats().pinned_bytes)
            return grad

    b, w = Builder(), Parameter(np.ones(1024, "float32"))
    g = b.build(scan(lambda h, _: (ops.sin(b.add(Watch(), h)), None), w, length=4)[0].sum())
    g.forward()
    g.backward()
    assert np.diff(pinned).tolist() == [-2 * 4096] * 3


def test_a_checkpoint_needs_the_square_root_of_the_memory():
    def peaks(count):
        g = build(checkpoint)
        g.forward(sequence(count))
        g.backward()
        high_water, step = g.arena.stats().high_water, g.compile(backward=True)
        step(sequence(count))
        assert_sound(step.plan)
        return np.array([high_water, step.plan.peak_bytes])

    short, long = peaks(100), peaks(1600)
    assert (long < 4 * short).all() and (short < 100 * 4096 / 2).all()


def test_a_budget_does_too_and_changes_no_bit():
    def gradient(count, budget):
        g = build()
        step = g.compile(backward=True, memory_budget=budget)
        step(sequence(count))
        assert_sound(step.plan)
        return g.parameters()[0].grad.tobytes(), step.plan.peak_bytes

    def least(count):
        with pytest.raises(BudgetError) as refused:
            gradient(count, 1)
        return refused.value.least_bytes

    assert least(1600) < 4 * least(100)
    (lean, small), (plain, large) = gradient(1600, least(1600)), gradient(1600, None)
    assert lean == plain and small <= least(1600) < large / 20


def test_a_profile_has_a_row_for_each_loop():
    g = build()
    rows = g.compile(backward=True).profile(sequence(7), repeat=1).rows
    loops = [(row.node, row.phase, row.detail[:7]) for row in rows if row.kernel == "loop"]
    assert loops == [("scan#0", "forward", "7 times"), ("scan#0", "backward", "7 times")]


def test_an_arena_that_fills_up_halfway_keeps_no_pin():
    g = build(arena=Arena("1 MiB"))
    for _ in range(3):
        with pytest.raises(MemoryError, match="cannot allocate"):
            g.forward(sequence(1000))
        assert g.arena.stats().live_bytes == 0
    assert np.isfinite(g.forward(sequence(10)))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(("batch", "width"), [(53, 21), (3, 150)], ids=["rows", "columns"])
def test_the_fused_recurrence_has_the_same_bits_for_any_batch_and_threads(kind, batch, width):
    layer, rng = kind(4, width, bidirectional=True), np.random.default_rng(0)
    x, lengths = rng.normal(size=(5, batch, 4)), rng.integers(0, 6, batch)

    def run(rows, threads=1, engine="native"):
        b = Builder(engine=engine)
        y, _ = layer(b.input("x", requires_grad=True), lengths=lengths[rows])
        g = b.build(ops.sin(y).sum(), y)
        g.engine.threads, g.arena.poison = threads, True
        return np.concatenate([g.forward(x[:, rows])[1], g.backward()["x"]], -1)

    whole = run(np.s_[:])
    assert whole.tobytes() == run(np.s_[:], threads=3).tobytes()
    assert whole[:, 1:2].tobytes() == run(np.s_[1:2]).tobytes()
    np.testing.assert_allclose(whole, run(np.s_[:], engine="numpy"), atol=1e-5)
