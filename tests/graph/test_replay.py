"""A replayed pass is the walker's pass: the same bits, the same pins, the same failures."""

import itertools

import numpy as np
import pytest
from support.models import (
    Cube,
    assert_clean,
    assert_same_bits,
    builder,
    grads,
    rows,
    tiny_gpt,
    tiny_mlp,
    tokens,
    weights,
)
from support.random_graphs import random_graph
from support.replays import pins, replayed, walking

from arena import ArenaExhausted
from graph import GraphError, Node, Parameter, checkpoint, nn, ops, optim
from graph.core.custom import CustomOp
from graph.core.registry import REGISTRY
from graph.verify.run_sample import trials, upstream


def custom_nodes(g):
    return [it.op.node for it in g.schedule.nodes if isinstance(it.op, CustomOp)]


def log_pins_in_nodes(g, log):
    def spied(method):
        def spy(*args):
            log.append(pins(g))
            return method(*args)

        return spy

    for node in custom_nodes(g):
        node.forward, node.backward = spied(node.forward), spied(node.backward)


def twins(seed, engine="native"):
    (g, batch), (walked, _) = random_graph(seed, engine), random_graph(seed, engine)
    return g, walking(walked), batch()


def one_pass(g, batch):
    for p in g.parameters():
        p.grad = None
    outputs = g.forward(**batch)
    was_replayed, held = replayed(g), pins(g)
    g.arena.reset(retain=True)
    g.arena.zeros(1 << 12)
    g.backward(np.float32(0.75))
    assert_clean(g.arena)
    return was_replayed, held, [*outputs, *[it for it in grads(g) if it is not None]]


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_give_the_walkers_bits_and_pins(seed, engine):
    g, walked, batch = twins(seed, engine)
    logs = [], []
    log_pins_in_nodes(g, logs[0]), log_pins_in_nodes(walked, logs[1])
    for turn in range(3):
        got, expected = one_pass(g, batch), one_pass(walked, batch)
        assert (got[0], expected[0]) == (turn > 0, False)
        assert got[1] == expected[1]
        assert_same_bits(got[2], expected[2])
    assert logs[0] == logs[1]


@pytest.mark.parametrize("name", REGISTRY)
def test_every_op_replays_with_the_walkers_bits_and_pins(name):
    def run(g, inputs):
        outputs = g.forward(**inputs)
        was_replayed, held, found = replayed(g), pins(g), {}
        if outputs[0].dtype.kind == "f":
            g.arena.reset(retain=True)
            found = g.backward(upstream(outputs[0].shape, 0))
        return was_replayed, held, [array.tobytes() for array in (*outputs, *found.values())]

    for trial in trials(REGISTRY[name], "float32", 0):
        g, walked = trial.build(builder()), walking(trial.build(builder()))
        run(g, trial.inputs), run(walked, trial.inputs)
        assert run(g, trial.inputs) == (True, *run(walked, trial.inputs)[1:])


class Countdown:
    left = -1

    def due(self):
        self.left -= 1
        return self.left == -1


def fail_in(g, label, countdown):
    """Makes the arena refuse that node's n-th block, and a custom node raise at its n-th call."""
    lease = g.arena.lease

    def failing_lease(nbytes, owner=None):
        return lease(2**60 if owner == label[0] and countdown.due() else nbytes, owner)

    def failing(method, own):
        return lambda *args: 1 / 0 if own == label[0] and countdown.due() else method(*args)

    g.arena.lease = failing_lease
    for it in g.schedule.nodes:
        if isinstance(it.op, CustomOp):
            node = it.op.node
            node.forward = failing(node.forward, it.label)
            node.backward = failing(node.backward, it.label)


@pytest.mark.parametrize("seed", range(12))
def test_a_failure_at_each_node_leaves_what_the_walkers_does(seed):
    g, walked, batch = twins(seed)
    label, countdown, failures = [None], Countdown(), 0
    fail_in(g, label, countdown)
    for each in (g, walked):
        one_pass(each, batch), one_pass(each, batch)
    for node in g.schedule.nodes:
        for n in itertools.count():
            label[0], countdown.left, state = node.label, n, g.rng.read()
            try:
                one_pass(g, batch)
            except (ArenaExhausted, ZeroDivisionError) as error:
                assert error.__notes__
                failures += 1
            else:
                one_pass(walked, batch)
                break
            assert_clean(g.arena)
            g.arena.reset()
            assert g.arena.stats().live_bytes == 0
            assert grads(g) == [None] * len(g.parameters())
            if (g.rng.read() != state).any():  # forward had finished, and has used up its masks
                walked.forward(**batch)
            got, expected = one_pass(g, batch), one_pass(walked, batch)
            assert got[0] and got[1] == expected[1]
            assert_same_bits(got[2], expected[2])
    assert failures >= 5


class Positives(Node):
    """Its result's length follows the data."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        self.save_for_backward(x > 0)
        return x[x > 0]

    def backward(self, grad, x):
        dx = np.zeros_like(x)
        dx[self.saved[0]] = grad
        return (dx,)


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("wrap", [lambda fn, x: fn(x), checkpoint], ids=["plain", "checkpoint"])
def test_a_node_whose_shape_follows_the_data_hands_the_pass_to_the_walker(engine, wrap):
    def build():
        b, node, norm = builder(engine), Positives(), nn.BatchNorm2d(2)
        w = Parameter(np.linspace(0.5, 2, 3, dtype="float32"))
        x = b.input("x", requires_grad=True)
        early = ops.tanh(b.add(Cube(), ops.dropout(norm(x * w), 0.25)))
        picked = wrap(lambda v: ops.exp(b.add(node, v * 2)), x * w)
        return b.build(ops.sum(ops.dropout(picked, 0.5)) * ops.sum(early * early)), node

    (g, node), (walked, twin) = build(), build()
    walking(walked)
    ways = []
    for shift in (0, 0, 0, 0.7, 0.7, 0):
        x = np.linspace(-1, 1, 12, dtype="float32").reshape(2, 2, 1, 3) + np.float32(shift)
        results = []
        for each in (g, walked):
            loss = each.forward(x)
            ways.append(replayed(each))
            held = pins(each)
            each.arena.reset(retain=True)
            state = [p.data for p in each.schedule.parameters.values()]
            results.append((held, [loss, each.backward()["x"], *grads(each), *state]))
            assert_clean(each.arena)
        assert results[0][0] == results[1][0]
        assert_same_bits(results[0][1], results[1][1])
    assert ways[::2] == [False, True, True, False, False, False]
    assert node.calls == twin.calls


def test_a_replay_takes_any_seed_and_gives_input_gradients():
    b = builder()
    x, unused = b.input("x", requires_grad=True), b.input("unused", requires_grad=True)
    g = b.build((x * x).T, unused + 1)
    for scale in (1, 2, 3):
        values = np.arange(6.0).reshape(2, 3) * scale
        assert_same_bits(g.forward(values, np.ones(2))[0], (values * values).T.copy())
        found = g.backward(np.arange(6).reshape(2, 3).T * scale)
        assert found["x"].tolist() == (2 * values * values).tolist()
        assert found["unused"].tolist() == [0, 0]


def test_an_input_may_come_to_require_a_gradient():
    b, values = builder(), np.arange(3)
    x, ids = b.input("x"), b.input("ids", "int64")
    g = b.build(ops.sum(x * 0.5 + ids))
    g.forward(values, values)
    x.requires_grad = True
    g.forward(values, values)
    assert g.backward()["x"].tolist() == [0.5] * 3
    ids.requires_grad = True
    with pytest.raises(GraphError, match="'ids' is int64, and only floats have gradients"):
        g.forward(values, values)


def test_a_warm_graph_notices_each_change():
    def run(g):
        opt, results = optim.SGD(g.parameters(), lr=0.1, momentum=0.9), []
        first = g.parameters()[0]
        for turn in range(12):
            first.requires_grad = not 3 <= turn < 6
            opt.lr = 0.1 + turn / 100
            if turn == 8:
                first.data = first.data * 0.5
            if turn % 5:
                opt.zero_grad()
            results.append(g.forward(**rows(turn)))
            g.backward()
            results += [grad.copy() for grad in grads(g) if turn % 4 == 0]
            opt.step()
        return [*results, *weights(g)]

    assert_same_bits(run(tiny_mlp()), run(walking(tiny_mlp())))


def test_a_bad_index_in_a_replay_names_its_node_and_changes_nothing():
    g, batch = tiny_gpt(dropout=0.1), tokens(0)
    for _ in range(3):
        g.forward(**batch)
    before = g.rng.read()
    with pytest.raises(IndexError, match=r"tokens.embedding#\d+: id 99 is out of range"):
        g.forward(**batch | {"x": np.full_like(batch["x"], 99)})
    assert_clean(g.arena)
    assert (g.rng.read() == before).all()


def test_a_warm_graph_still_checks_the_values_of_its_inputs():
    b = builder()
    g = b.build(b.input("n", "int64") + 1)
    for _ in range(3):
        assert g.forward(np.array([2.0])).tolist() == [3]
    with pytest.raises(GraphError, match="must be int64"):
        g.forward(np.array([2.5]))


def test_a_warm_backward_never_writes_to_a_gradient_that_was_read_or_shared():
    b, first, second = builder(), Parameter(np.ones(3)), Parameter(np.ones(3))
    alone = Parameter(np.ones(3))
    g, read = b.build(ops.sum((first + second) * b.input("x") * alone)), []
    for turn in range(8):
        first.grad = second.grad = alone.grad = None
        g.forward(np.full(3, turn)), g.backward()
        if turn > 3:
            read.append(grads(g))
            first.grad += 10
    assert [[grad[0] for grad in own] for own in read] == [[n + 10, n, 2 * n] for n in range(4, 8)]


def test_a_gradient_that_a_node_sets_during_a_warm_backward_is_added_to():
    class Sets(Cube):
        armed = False

        def backward(self, grad, x):
            if self.armed:
                w.grad = np.full(2, 100.0)
            return super().backward(grad, x)

    b, w, node = builder(), Parameter(np.ones(2)), Sets()
    g = b.build(ops.sum(b.add(node, w * 2)))
    for node.armed in (False, False, False, True):
        w.grad = None
        g.forward(), g.backward()
    assert w.grad.tolist() == [124, 124]
