"""Threads that share parameters take turns, and those that change nothing shared do not."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support.interrupts import interrupted_at
from support.models import Cube, builder

from graph import GraphError, Parameter, nn, ops, optim

SIZE = 4096


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(calls, times=200):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [*pool.map(lambda call: [call() for _ in range(times)], calls)]


def zeros(**options):
    return Parameter(np.zeros(SIZE, "float32"), **options)


@pytest.mark.parametrize("compiled", [(False, False), (False, True), (True, True)])
def test_every_gradient_arrives(compiled):
    w = zeros()

    def backward(is_compiled):
        g = builder().build(w.sum())
        return g.compile(backward=True) if is_compiled else lambda: (g.forward(), g.backward())

    together([*map(backward, compiled)], 600)
    assert set(w.grad) == {1200}


@pytest.mark.parametrize("accumulate", [1, 3])
def test_compiled_steps_lose_no_update_and_see_none_half_made(accumulate):
    u, w = zeros(), zeros()

    def step():
        g = builder().build(u.sum() + w.sum(), u.max() - w.min())
        compiled = g.compile(optim.SGD([u, w], lr=1.0), accumulate=accumulate)
        return lambda: (compiled()[1], compiled.flush())[0]

    reader = builder().build(w.max() - u.min())
    gaps = together([step(), step(), reader.forward, reader.compile()], 100)
    assert set(u.data) == set(w.data) == {-200} and not np.any(gaps)


@pytest.mark.parametrize("shared", [False, True])
def test_optimizer_steps_lose_no_update(shared):
    w = zeros()
    w.grad = np.ones(SIZE)
    first = optim.SGD([w], lr=1.0)
    together([first.step, (first if shared else optim.SGD([w], lr=1.0)).step])
    assert set(w.data) == {-400}


def test_updates_statistics_and_the_random_counter_lose_no_call():
    count, norm, b = zeros(requires_grad=False), nn.BatchNorm1d(2), builder()
    counters = [builder().build(updates={count: count + 1}) for _ in range(2)]
    together([counters[0].forward, counters[1].compile()])
    assert set(count.data) == {400}
    normalised, dropped = norm(np.eye(2, dtype="float32")), ops.dropout(np.ones(64), 0.5)
    g = b.build(normalised, dropped)
    together([g.select(normalised).forward, g.select(normalised).compile()])
    assert norm.num_batches_tracked.data == 400
    masks = together([g.select(dropped).forward, g.select(dropped).compile()])
    assert len({mask.tobytes() for each in masks for mask in each}) == 400


def test_graphs_that_share_a_custom_node_keep_their_own_saves():
    b = builder()
    y = b.add(Cube(), b.input("x", requires_grad=True)).sum()

    def gradient(g, x):
        g.forward(np.full(3, x))
        return g.backward()["x"][0]

    found = together([partial(gradient, b.build(y), x) for x in (1.0, 2.0)])
    assert [set(it) for it in found] == [{3}, {12}]


class Calls(Cube):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        self.function()
        return super().forward(x)


def calling(function, value):
    b = builder()
    return b.build(b.add(Calls(function), value).sum())


def test_calls_that_change_nothing_shared_overlap():
    meet, norm = threading.Barrier(4, timeout=20).wait, nn.BatchNorm1d(2).eval()
    readers = [calling(meet, norm(np.eye(2))).forward for _ in range(2)]
    own = [calling(meet, zeros()) for _ in range(2)]
    results = together([*readers, *[g.compile(optim.SGD(g.parameters())) for g in own]], 2)
    assert results[0] == results[1]


def test_a_second_caller_is_refused_and_one_that_waits_can_be_interrupted():
    inside, go_on, w = threading.Event(), threading.Event(), Parameter([1.0])
    g = calling(lambda: (inside.set(), go_on.wait(60)), w)
    step, other = g.compile(optim.SGD([w], lr=1.0)), builder().build(w.sum())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(step)
        inside.wait(60)
        with pytest.raises(GraphError, match="already running"):
            step()
        threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
        assert interrupted_at(10**9, other.forward) == "raised"
        threading.Timer(0.02, go_on.set).start()
        assert (other.forward(), first.result()) == (-2, 1)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_custom_node_may_call_a_graph_that_shares_its_state(parallel):
    count, b = Parameter(0.0, requires_grad=False), builder()
    inner = builder().build(count + 5)
    g = b.build(b.add(Calls(inner.forward), count), updates={count: count + 1})
    assert [g.forward(parallel=parallel) for _ in range(3)] == [0, 1, 8]
