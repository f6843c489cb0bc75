"""Under Ctrl-C a call raises with nothing changed, or returns and is interrupted afterwards."""

import itertools
import os
import signal
import threading
import time
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from support.interrupts import check_every_point, interrupted_at
from support.models import Cube, assert_clean, assert_same_bits, builder, rows, weights
from support.processes import python

from arena import Arena, ArenaExhausted
from graph import Node, Parameter, nn, ops, optim, scan
from graph.core.journal import Journal
from graph.core.transaction import begin_commit, transaction
from graph.engines.numpy import NumpyEngine

X = rows(0)["x"]


def stateful(engine="native"):
    """It has running statistics, a mask, a counter and a cache that is written in place."""
    b, rng = builder(engine), np.random.default_rng(0)
    calls = Parameter(0.0, requires_grad=False)
    cache = Parameter(np.zeros((6, 3), "float32"), requires_grad=False)
    h = nn.BatchNorm1d(3)(nn.Linear(5, 3, rng=rng)(b.input("x")))
    written = ops.update_slice(cache, ops.dropout(h, 0.2), 1)
    g = b.build((written * written).sum(), updates={calls: calls + 1, cache: written})
    return g, optim.AdamW(g.parameters(), lr=0.1, max_grad_norm=1.0)


def scene(kind, engine="native"):
    g, opt = stateful(engine)
    step = g.compile(backward=True) if kind == "gradients" else None
    step = step or g.compile(opt, accumulate=1 + (kind in ("accumulate", "flush")))

    def ready():
        if kind in ("backward", "first backward", "update"):
            g.forward(X)
        if kind == "first backward":
            opt.zero_grad()
        if kind == "update":
            g.backward()
        if kind == "flush" and not step.accumulated:
            step(X)
        calls = {"forward": partial(g.forward, X), "update": opt.step, "flush": step.flush}
        calls["profile"] = partial(step.profile, X, repeat=2)
        return g.backward if "backward" in kind else calls.get(kind, partial(step, X))

    def state():
        grads = [p.grad_state.read() for p in g.parameters() if p.grad_state]
        moments = [it.read() for it in (g.rng, *opt.moments())]
        return [*weights(g), *grads, *moments, np.array(step.accumulated)]

    return ready, state


KINDS = "forward", "backward", "first backward", "update", "step", "accumulate", "gradients"


@pytest.mark.parametrize("kind", KINDS)
def test_at_every_point_of_a_warm_call(kind):
    check_every_point(partial(scene, kind))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "engine", "stride", "cold"),
    [
        ("forward", "native", 81, True),
        ("backward", "native", 27, True),
        ("flush", "native", 81, False),
        ("profile", "native", 243, False),
        ("step", "numpy", 81, False),
        ("update", "numpy", 27, False),
    ],
)
def test_in_walks_in_a_flush_and_on_the_numpy_engine(kind, engine, stride, cold):
    check_every_point(partial(scene, kind, engine), stride, cold)


@pytest.fixture
def alarm():
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield partial(signal.setitimer, signal.ITIMER_REAL)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, earlier)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_of_many_minutes_stops_between_its_kernels(alarm, compiled):
    b, w = builder(), Parameter(np.eye(256, dtype="float32"), requires_grad=False)
    scale = Parameter(1.0)

    def repeated(body, h):
        return scan(lambda h, _: (body(h), ()), h, b_times)[0]

    b_times = b.input("times")
    h = repeated(partial(repeated, lambda h: h @ w), w + 0)
    g = b.build(h.sum() * scale)
    call = g.compile(optim.SGD([scale], lr=1.0)) if compiled else g.forward
    call(np.zeros(1))
    before = weights(g)
    with pytest.raises(KeyboardInterrupt):
        alarm(0.1)
        call(np.zeros(2000))
    assert_same_bits(weights(g), before)
    assert_clean(g.arena)


def test_a_signal_that_python_has_yet_to_handle_stops_the_commit(alarm):
    b, w = builder(), Parameter(np.eye(384, dtype="float32"))
    h = w
    for _ in range(8):
        h = h @ w
    step = b.build(h.sum()).compile(optim.SGD([w], lr=1e-6))
    step()
    before = w.data.copy()
    with pytest.raises(KeyboardInterrupt):
        alarm(0.0005)
        step()
    assert_same_bits(w.data, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM])
def test_a_second_signal_does_not_cut_the_undoing_short(alarm, monkeypatch, number):
    class Interrupted(Cube):
        def forward(self, x):
            monkeypatch.setattr(Journal, "roll_back", signalled)
            raise KeyboardInterrupt

    def signalled(journal):
        monkeypatch.undo()
        signal.raise_signal(number)
        journal.roll_back()

    b, cache = builder(), Parameter(np.zeros(3), requires_grad=False)
    written = ops.update_slice(cache, [1.0], 1)
    g = b.build(b.add(Interrupted(), written), updates={cache: written})
    assert interrupted_at(10**9, g.forward) == "raised"
    assert not cache.data.any()


class Commits:
    @transaction()
    def run(self, afterwards):
        begin_commit()
        signal.raise_signal(signal.SIGINT)
        return afterwards()


def test_a_held_ctrl_c_goes_once_to_the_users_own_handler():
    seen = []
    earlier = signal.signal(signal.SIGINT, lambda *_: seen.append("handled"))
    try:
        result = Commits().run(lambda: len(seen))
        seen += ["returned"]
        time.sleep(0)
        assert (result, seen) == (0, ["returned", "handled"])
        signal.raise_signal(signal.SIGINT)
        assert seen == ["returned", "handled", "handled"]
    finally:
        signal.signal(signal.SIGINT, earlier)


@pytest.mark.slow
def test_a_call_that_hangs_after_its_commit_can_still_be_ended():
    def hang():
        time.sleep(2.1)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the second Ctrl-C was held too")

    assert interrupted_at(10**9, partial(Commits().run, hang)) == "raised"


@pytest.mark.slow
def test_such_a_call_is_killed_where_sigint_has_its_default_action():
    script = """if True:
        import signal, time
        from graph.core.transaction import begin_commit, transaction

        @transaction()
        def hang():
            begin_commit()
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)
                print("held", flush=True)
                time.sleep(2.1)

        signal.signal(signal.SIGINT, signal.SIG_DFL)
        hang()
    """
    done = python("-c", script)
    assert (done.stdout, done.returncode) == ("held\n", -signal.SIGINT)


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_no_memory_for_the_outputs(engine):
    b, w = builder(engine), Parameter([1.0])
    outputs = [ops.full((2**16,), float(i)) for i in range(8)]
    step = b.build(w.sum(), *outputs).compile(optim.SGD([w], lr=1.0))
    step()
    with pytest.raises(ArenaExhausted, match="cannot allocate"), Arena("1MiB").use():
        step()
    assert w.data == 0


def test_no_memory_for_the_zeros_of_an_input_that_gets_no_gradient():
    b, w = builder(), Parameter([1.0])
    g = b.build(w.sum(), b.input("x", requires_grad=True).sum())
    for _ in range(3):
        g.forward(np.ones(2**19))
        with pytest.raises(ArenaExhausted, match="cannot allocate"), Arena("1MiB").use():
            g.backward()
        assert w.grad is None


@pytest.mark.parametrize("kind", ["forward", "backward", "update", "step"])
def test_the_numpy_engine_runs_out_of_memory_near_the_end(kind):
    class Failing(NumpyEngine):
        launches, fails_at = 0, None

        def launch(self, *launch):
            super().launch(*launch)
            Failing.launches += 1
            if Failing.launches == Failing.fails_at:
                raise MemoryError

    ready, state = scene(kind, Failing)
    for _ in range(3):
        call, start = ready(), Failing.launches
        call()
    count = Failing.launches - start
    for early in range(2):
        call, before = ready(), state()
        Failing.fails_at = Failing.launches + count - early
        with pytest.raises(MemoryError):
            call()
        assert_same_bits(state(), before)


def branches(node):
    b = builder()
    x = b.input("x", requires_grad=True)
    return b.build(sum(b.add(node(), x + i) for i in range(4)).sum())


def test_at_every_point_of_a_parallel_forward():
    g, outcomes = branches(Cube), set()
    expected = g.forward(X)
    for point in itertools.count(0, 3):
        outcome = interrupted_at(point, partial(g.forward, X, parallel=True), again=True)
        if outcome is None:
            break
        if outcome == "raised" and point:
            assert_clean(g.arena)
        g.release_saved()
        g.arena.reset()
        outcomes.add(outcome)
    assert outcomes == {"raised", "returned"}
    assert g.forward(X, parallel=True) == expected


def test_a_custom_node_that_blocks_is_left_behind_and_saves_nothing():
    go_on, entered, order = threading.Event(), itertools.count(), []

    class Blocks(Cube):
        def forward(self, x):
            scratch = self.empty(x.shape, x.dtype)
            self.save_for_backward(x)
            if next(entered) == 0:
                os.kill(os.getpid(), signal.SIGINT)
                assert go_on.wait(60)
                self.save_for_backward(scratch)
                order.append((g.arena.block_of(scratch).alive, g.arena.stats().pinned_bytes))
            order.append("ran")
            return x

    b = builder()
    g = b.build(b.add(Blocks(), b.input("x", requires_grad=True)).sum())
    assert interrupted_at(10**9, partial(g.forward, X, parallel=True)) == "raised"
    assert_clean(g.arena)
    assert not order
    threading.Timer(0.05, go_on.set).start()
    assert g.forward(X) == pytest.approx(X.sum())
    assert order == [(True, 0), "ran", "ran"]


def test_no_thread_to_be_had(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    g = branches(Node)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        g.forward(X, parallel=True)
    assert_clean(g.arena)


@pytest.mark.parametrize("handler", [signal.SIG_IGN, signal.default_int_handler])
def test_between_calls_ctrl_c_does_what_its_handler_says(handler):
    g, opt = stateful()
    step, earlier = g.compile(opt), signal.getsignal(signal.SIGINT)
    step(X)
    signal.signal(signal.SIGINT, handler)
    try:
        for _ in range(2):
            step(X)
            ignored = handler is signal.SIG_IGN
            with nullcontext() if ignored else pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, earlier)
