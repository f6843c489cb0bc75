"""Backward gives the gradient of what forward saw, or raises, whatever changes in between."""

import numpy as np
import pytest
from support.models import Cube, assert_same_bits, builder
from support.ways import WAYS, builder_for, forward_of

from graph import GraphError, Parameter, checkpoint, nn, ops, optim, scan

X = np.random.default_rng(0).normal(1, 3, (4, 3)).astype("float32")
UNCOMPILED = [way for way in WAYS if way != "compiled"]

READS = {
    "plain": lambda b, h, s: h / s,
    "view": lambda b, h, s: h / s[None],
    "checkpoint": lambda b, h, s: checkpoint(lambda h: ops.tanh(h / s), h),
    "scan": lambda b, h, s: scan(lambda c, x: (ops.tanh(c + x / s), ()), s * 1, h)[0],
    "grad": lambda b, h, s: ops.grad(ops.sin(h / s), h),
    "custom": lambda b, h, s: b.add(Scales(), h, s),
}


class Scales(Cube):
    def forward(self, x, scale):
        return x * scale

    def backward(self, grad, x, scale):
        return grad * scale, None

    def infer(self, x, scale):
        return x


def frozen(values):
    return Parameter(np.array(values, "float32"), requires_grad=False)


def expected(read, state):
    """The gradient from a graph in which the state is a constant."""
    b, w = builder(), Parameter(np.ones(3, "float32"))
    g = b.build(read(b, b.input("x") * w, frozen(state)).sum())
    g.forward(X), g.backward()
    return w.grad


def gradient_of(g, w, way):
    forward = g.compile(backward=True) if way == "compiled" else forward_of(g, way)

    def run(between=lambda: None):
        w.grad = None
        forward(X), between()
        if way != "compiled":
            g.backward()
        return w.grad

    return run


@pytest.mark.parametrize(
    ("way", "read"),
    [*[(way, "plain") for way in WAYS], *[(way, r) for way in WAYS[1:3] for r in [*READS][1:]]],
)
def test_a_node_beside_a_training_batch_norm_reads_its_statistics(way, read):
    b, w, mean, variance = builder_for(way), Parameter([1.0] * 3), frozen([0] * 3), frozen([2] * 3)
    count, h = frozen(1), b.input("x") * w
    y = ops.batch_norm(h, mean, variance, num_batches_tracked=count)
    g = b.build(READS[read](b, h, variance).sum() + (h * count).sum(), y)
    gradient = gradient_of(g, w, way)
    for calls in (1, 2, 3):
        right = expected(READS[read], variance.data) + calls * X.sum(0)
        np.testing.assert_allclose(gradient(), right, 1e-5)
        assert count.data == calls + 1


@pytest.mark.parametrize("mover", ["walked", "replayed", "compiled"])
@pytest.mark.parametrize("way", ["walked", "replayed"])
def test_another_graph_moves_the_statistics(way, mover):
    b, w, norm = builder(), Parameter([1.0] * 3), nn.BatchNorm1d(3)
    h = b.input("x") * w
    trains = b.build(norm(h))
    move = forward_of(trains, mover)
    evaluates = trains.select(checkpoint(lambda h: ops.sin(norm(h)) / norm.running_var, h).sum())
    evaluates.training = False
    has_the_norm = gradient_of(evaluates, w, way)
    only_reads = gradient_of(trains.select((h / norm.running_var).sum()), w, way)
    for _ in range(3):
        undisturbed = has_the_norm()
        assert_same_bits(has_the_norm(lambda: move(X)), undisturbed)
        with pytest.raises(GraphError, match="running_var' was updated between forward and back"):
            only_reads(lambda: move(X))
        assert w.grad is None


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_another_graph_updates_what_it_read(compiled, in_place):
    b, w, state = builder(), Parameter([1.0] * 3), frozen([1, 2, 3])
    state.name = "state"
    g = b.build((b.input("x") * w * state).sum())
    new = ops.update_slice(state, [7.0], 1) if in_place else state + 1
    other = g.select(new, updates={state: new})
    update = other.compile() if compiled else other.forward
    for _ in range(3):
        with pytest.raises(GraphError, match="'state' was updated between forward and backward"):
            gradient_of(g, w, "replayed")(update)


@pytest.mark.parametrize("way", ["walked", "replayed", "compiled"])
def test_a_custom_node_has_another_graph_update_it(way):
    class Meddles(Cube):
        def forward(self, x):
            other.forward()
            return super().forward(x)

    b, w, state = builder(), Parameter([1.0] * 3), Parameter(2.0, "state", requires_grad=False)
    other = builder().build(updates={state: state + 1})
    gradient = gradient_of(b.build(b.add(Meddles(), b.input("x") * w * state).sum()), w, way)
    for _ in range(3):
        with pytest.raises(GraphError, match=r"^parameter 'state' was updated between forward"):
            gradient()
        assert w.grad is None


def test_a_skipped_update_takes_back_statistics_that_a_forward_saw():
    b, w, norm = builder(), Parameter([1.0] * 3), nn.BatchNorm1d(3)
    h = b.input("x") * w
    g = b.build((norm(h) * b.input("scale")).sum())
    step = g.compile(optim.SGD(g.parameters()), accumulate=2, on_nonfinite="skip")
    step(X, 1.0)
    with pytest.raises(GraphError, match="running_var' was updated between forward and backward"):
        gradient_of(g.select((h / norm.running_var).sum()), w, "walked")(lambda: step(X, np.nan))


@pytest.mark.parametrize("way", UNCOMPILED)
def test_modes_and_the_random_counter_change(way):
    def gradients(disturbed):
        b, w, norm, drop = builder_for(way), Parameter([1.0] * 3), nn.BatchNorm1d(3), nn.Dropout()

        def block(h):
            return scan(lambda c, x: (ops.sin(c + drop(x)), ()), w, drop(norm(h)))[0]

        g = b.build(checkpoint(block, b.input("x") * w).sum())
        other, gradient = g.select(*g.outputs).compile(), gradient_of(g, w, way)

        def disturb():
            other(X)
            g.training = False
            norm.eval(), drop.eval()

        for _ in range(2):
            yield gradient(disturb if disturbed else lambda: None)
            if not disturbed:
                disturb()
            g.training = True
            norm.train(), drop.train()

    assert_same_bits([*gradients(True)], [*gradients(False)])
