"""`updates=`: the next values of parameters that do not train."""

import numpy as np
import pytest
from support.models import Cube, assert_clean, assert_same_bits, builder, weights
from support.plans import assert_sound
from support.replays import replayed
from support.ways import WAYS, builder_for, forward_of, step_of

import graph
from graph import GraphError, Parameter, checkpoint, nn, ops, optim, scan
from graph.compile.plan import BudgetError

every_way = pytest.mark.parametrize("way", WAYS)


def frozen(data, name=None):
    return Parameter(np.array(data, float), name, requires_grad=False)


def batch(seed, rows=4, width=3):
    return np.random.default_rng(seed).normal(size=(rows, width))


class Learner:
    """A regression onto its own target network, with averaged weights and a counter."""

    def __init__(self, b):
        self.w = w = Parameter(batch(10, 3), "w")
        self.target, self.average = frozen(batch(11, 3), "target"), frozen(w.data, "average")
        self.count, x = nn.Buffer(0, "count"), b.input("x")
        loss = (((x @ w) @ self.target.T - x) ** 2).mean()  # its backward reads the target
        updates = {self.target: w, self.average: 0.75 * self.average + 0.25 * w}
        self.g = b.build(loss, updates=updates | {self.count: self.count + x.shape[0]})
        self.opt = optim.SGD([w], lr=0.01)

    def follow(self, step, batches, accumulate=1):
        w, target, average, count = weights(self.g)
        grads = []
        for x in batches:
            error = x @ w @ target.T - x
            np.testing.assert_allclose(step(x), (error**2).mean(), 1e-12)
            grads.append(x.T @ (2 * error / error.size) @ target)
            target, average, count = w, 0.75 * average + 0.25 * w, count + len(x)
            if len(grads) == accumulate:
                w, grads = w - 0.01 * np.mean(grads, 0), []
            for ours, expected in zip(weights(self.g), (w, target, average, count), strict=True):
                np.testing.assert_allclose(ours, expected, 1e-12)
        assert_clean(self.g.arena)


BATCHES = [batch(0), batch(1), batch(2, rows=2), batch(3)]


@every_way
def test_a_target_network_averaged_weights_and_a_counter(way):
    learner = Learner(builder_for(way))
    learner.follow(step_of(learner.g, learner.opt, way), BATCHES)
    if way not in ("numpy", "primitive"):  # their kernels round differently
        walked = Learner(builder())
        walked.follow(step_of(walked.g, walked.opt, "walked"), BATCHES)
        assert_same_bits(weights(learner.g), weights(walked.g))


@pytest.mark.parametrize("way", ["replayed", "compiled"])
def test_a_users_optimizer_writes_after_the_updates_have_read(way):
    class Descent(optim.Optimizer):
        def update(self, p, grad, state, hyper):
            return p - hyper["lr"] * grad, {}

    learner = Learner(builder())
    opt = Descent([learner.w], defaults={"lr": 0.01})
    learner.follow(step_of(learner.g, opt, way), BATCHES)


def test_each_call_updates_while_gradients_accumulate():
    learner = Learner(builder())
    learner.follow(learner.g.compile(learner.opt, accumulate=2), BATCHES, accumulate=2)


@every_way
def test_parameters_swap_and_read_their_own_views(way):
    first, second, square = frozen([1, 2]), frozen([3, 4]), frozen([[1, 2], [3, 4]])
    flag, b = nn.Buffer(False), builder_for(way)
    updates = {first: second, second: first[::-1], square: square.T, flag: ~flag}
    forward = forward_of(b.build(first, updates=updates), way)
    for _ in range(3):
        old = [p.data.copy() for p in updates]
        assert_same_bits(forward(), old[0])
        expected = old[1], old[0][::-1], old[2].T, np.array(~old[3])
        assert_same_bits([p.data for p in updates], expected)


@every_way
@pytest.mark.parametrize("through", ["op", "node", "checkpoint", "scan"])
def test_backward_sees_what_forward_saw(way, through):
    class Product(Cube):
        def forward(self, x, scale):
            self.save_for_backward(scale)
            return x * scale

        def backward(self, grad, x, scale):
            return grad * (scale + self.saved[0]) / 2, None

        def infer(self, x, scale):
            return x

    w, scale, b = Parameter(np.ones(2)), frozen([2, 3]), builder_for(way)
    product = {
        "op": lambda: w * scale[::-1],
        "node": lambda: b.add(Product(), w, scale[::-1]),
        "checkpoint": lambda: checkpoint(lambda: w * (scale[::-1] + 0)),
        "scan": lambda: scan(lambda c, x: (c * scale[::-1], x), w, np.zeros(1))[0],
    }[through]()
    g = b.build(product.sum(), updates={scale: scale * 2})
    step = step_of(g, optim.SGD([w], lr=1), way)
    for _ in range(3):
        expected = w.data - scale.data[::-1]
        step()
        assert_same_bits(w.data, expected)


def test_a_budget_recomputes_nothing_from_state_that_has_changed():
    def run(budget):
        b, w = builder(), Parameter(batch(0, 32, 32))
        states = [frozen(batch(seed, 32, 32)) for seed in range(1, 7)]
        x = b.input("x")
        for _ in range(4):
            x = ops.tanh(x @ w)
        updates = {p: ops.sin(states[i - 1]) + w for i, p in enumerate(states)}
        g = b.build(x.sum(), updates=updates)
        step = g.compile(optim.SGD([w], 0.1), memory_budget=budget)
        step(batch(7, 32, 32))
        assert_sound(step.plan)
        return step.plan, weights(g)

    with pytest.raises(BudgetError) as refusal:
        run(1)
    (lean, ours), (plain, expected) = run(refusal.value.least_bytes), run(None)
    assert lean.peak_bytes < plain.peak_bytes
    assert_same_bits(ours, expected)


@pytest.mark.parametrize("way", ["replayed", "compiled"])
def test_a_resumed_run_has_the_same_bits(way, tmp_path):
    whole, resumed = Learner(builder()), Learner(builder())
    steps = [step_of(it.g, it.opt, way) for it in (whole, resumed)]
    whole.follow(steps[0], BATCHES)
    resumed.follow(steps[1], BATCHES[:2])  # so that it has plans already
    graph.save(tmp_path / "file", whole.g, whole.opt)
    graph.load(tmp_path / "file", resumed.g, resumed.opt)
    whole.follow(steps[0], BATCHES)
    resumed.follow(steps[1], BATCHES)
    assert_same_bits(weights(resumed.g), weights(whole.g))


def test_select_has_only_its_own_updates():
    learner = Learner(builder())
    before = weights(learner.g)
    learner.g.select(*learner.g.outputs).forward(batch(0))
    assert_same_bits(weights(learner.g), before)
    learner.g.select(learner.count, updates={learner.count: 7}).forward()
    assert_same_bits(weights(learner.g), [*before[:3], np.array(7)])


@every_way
def test_a_graph_may_have_only_updates(way):
    w, target = Parameter(np.ones(2)), frozen([0, 0])
    g = builder_for(way).build(updates={target: w})
    g.training, forward = False, forward_of(g, way)
    for value in range(3):
        w.data = [value, 1]
        assert forward() == ()
        assert_same_bits(target.data, w.data)
    with pytest.raises(GraphError, match="only updates"):
        g.compile(backward=True)() if way == "compiled" else g.backward()


@pytest.mark.parametrize("way", ["walked", "replayed", "compiled"])
def test_another_graphs_update_stops_a_backward_that_waits(way):
    w, scale = Parameter(np.ones(2)), frozen([2, 3], "scale")
    g = builder().build((w * scale).sum())
    double = forward_of(g.select(scale, updates={scale: 2 * scale}), way)
    for _ in range(3):
        g.forward()
        double()
        with pytest.raises(GraphError, match="'scale' was updated between forward and backward"):
            g.backward()


def test_state_does_not_change_the_dtype_of_inputs():
    b, w, total = builder(), Parameter([1, 2]), frozen(0)
    count, y = nn.Buffer(0), (b.input("x") * w).sum()
    g = b.build(y, updates={total: total + y, count: count + 1})
    assert_same_bits(g.forward(np.array([0.5, 2])), np.array(4.5, "float32"))
    assert (total.data, count.data) == (4.5, 1)


def test_what_build_refuses():
    b, w, kept = builder(), Parameter([1], "w"), frozen([1], "kept")
    for updates, cause in [
        ({w: w + 1}, "parameter 'w' trains"),
        ({kept + 1: kept}, "keys of updates must be parameters"),
        ({"kept": kept}, "keys of updates must be parameters"),
        ([(kept, kept)], "must be a dict"),
        ({kept: None}, "the update of 'kept'"),
    ]:
        with pytest.raises(GraphError, match=cause):
            b.build(w, updates=updates)


@every_way
def test_a_bad_update_changes_nothing(way):
    good, floats, whole = frozen(0), frozen([1, 2], "floats"), nn.Buffer(0, "whole")
    for bad, cause in [
        ({floats: floats[:1]}, r"'floats' has shape \(1,\), but the parameter has \(2,\)"),
        ({floats: 0.0}, r"'floats' has shape \(\)"),
        ({floats: floats > 0}, "'floats' is bool, but the parameter is float64"),
        ({whole: whole / 2}, "'whole' is float32, but the parameter is int64"),
        ({whole: 0.5}, "'whole' is float32"),
    ]:
        g = builder_for(way).build(good, updates={good: good + 1} | bad)
        with pytest.raises(GraphError, match=cause):
            forward_of(g, way)()
        assert_same_bits([good.data, floats.data], [np.array(0.0), np.array([1.0, 2])])
        assert_clean(g.arena)


@every_way
def test_a_parameter_that_is_unfrozen_later_is_refused(way):
    count = frozen(0, "count")
    forward = forward_of(builder_for(way).build(count, updates={count: count + 1}), way)
    assert [forward() for _ in range(3)] == [0, 1, 2]
    count.requires_grad = True
    for _ in range(2):
        with pytest.raises(GraphError, match="parameter 'count' trains"):
            forward()
    count.requires_grad = False
    assert forward() == 3


@every_way
def test_a_failure_later_in_the_pass_changes_nothing(way):
    count, b = frozen(0), builder_for(way)
    updates = {count: count + 1}
    g = b.build(ops.embedding(b.input("id"), np.ones((2, 1))), updates=updates)
    forward = forward_of(g, way)
    for calls in range(3):
        with pytest.raises(GraphError, match="id 2 is out of range"):
            forward(2)
        assert count.data == calls
        forward(1)
    assert way != "replayed" or replayed(g)


@pytest.mark.parametrize("way", ["walked", "replayed", "compiled"])
def test_running_statistics_are_read_as_forward_saw_them_and_updated_once(way):
    norm, seen, b = nn.BatchNorm2d(2, dtype="float64"), frozen([9, 9]), builder()
    y, x = norm(b.input("x")), batch(0, 8, 2).reshape(2, 2, 2, 2)
    forward = forward_of(b.build(y, updates={seen: norm.running_mean}), way)
    for _ in range(3):
        before = norm.running_mean.data.copy()
        forward(x)
        assert_same_bits(seen.data, before)
        assert (norm.running_mean.data != before).all()

    g = b.build(y, updates={norm.running_mean: seen})
    with pytest.raises(GraphError, match=r"twice, by batch_norm\S* and by updates"):
        forward_of(g, way)(x)
    g.training = False
    forward_of(g, way)(x)
    assert_same_bits(norm.running_mean.data, seen.data)
