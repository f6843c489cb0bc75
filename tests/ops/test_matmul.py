"""`matmul` and `linear` in a graph: invariance, layouts, what they save, and their errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from arena import Arena
from graph import Builder, GraphError, Parameter, ops
from graph.engines.native import NativeEngine

LAYERS = {
    "linear": lambda x, w: ops.linear(x, w, np.arange(w.data.shape[0], dtype="float32")),
    "transposed weight": lambda x, w: x @ ops.transpose(w),
    "plain weight": lambda x, w: x @ w,
}


def layer_graph(name, weight, requires_grad=True):
    b = Builder(Arena(poison=True))
    return b.build(LAYERS[name](b.input("x", requires_grad=requires_grad), weight))


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", LAYERS)
def test_a_row_has_the_same_bits_alone_and_in_a_batch(isa, name):
    g = layer_graph(name, Parameter(random(1000, 1000)))
    x, seed = random(3, 7, 1000), random(3, 7, 1000)[::-1]
    out, dx = g.forward(x=x), g.backward(seed)["x"]
    for rows in [(1, 4), (2, slice(1, 4)), (0,), (slice(1, 3), slice(6, 7))]:
        assert_array_equal(g.forward(x=x[rows]), out[rows])
        assert_array_equal(g.backward(seed[rows])["x"], dx[rows])


def test_a_weights_gradient_has_the_same_bits_in_either_layout(isa):
    weight, x, seed = random(45, 37), random(3, 50, 37), random(3, 50, 45)
    grads = []
    for name, data in [
        ("linear", weight),
        ("transposed weight", weight),
        ("plain weight", weight.T),
    ]:
        g = layer_graph(name, w := Parameter(data))
        g.forward(x=x)
        g.backward(seed)
        grads.append(w.grad if data is weight else w.grad.T)
    assert_allclose(grads[0], np.einsum("bto,bti->oi", seed, x, dtype="float64"), atol=1e-4)
    assert_array_equal(grads[1], grads[0])
    assert_array_equal(grads[2], grads[0])


@pytest.mark.parametrize("name", LAYERS)
def test_a_batch_folds_and_nothing_is_copied(name, monkeypatch):
    launched, launch = [], NativeEngine.launch

    def record(engine, kernel, outs, ins, params):
        launched.append((kernel, outs[0].shape))
        launch(engine, kernel, outs, ins, params)

    monkeypatch.setattr(NativeEngine, "launch", record)
    g = layer_graph(name, Parameter(random(5, 5)))
    g.forward(x=random(2, 3, 5))
    g.backward(random(2, 3, 5))
    assert launched == [("matmul", (6, 5)), ("matmul", (5, 5)), ("matmul", (6, 5))]


@pytest.mark.parametrize("name", LAYERS)
def test_the_input_is_saved_only_for_a_trainable_weight(name):
    x, weight = random(64, 16), Parameter(random(16, 16))
    g = layer_graph(name, weight)
    g.forward(x=x)
    assert g.arena.stats().pinned_bytes == x.nbytes
    weight.requires_grad = False
    g.forward(x=x)
    assert g.arena.stats().pinned_bytes == 0
    assert g.backward(x)["x"].shape == x.shape


def test_strided_views_as_operands():
    b, x, y = Builder(Arena(poison=True)), random(4, 9, 6), random(4, 9, 6)[::-1]
    left, right = b.input("x", requires_grad=True), b.input("y", requires_grad=True)
    g = b.build(
        (left[:, ::2, ::-1] @ ops.swapaxes(right, -1, -2))[1:3, 0, 0] @ np.ones(2, "float32")
    )
    assert_allclose(g.forward(x=x, y=y), np.sum(x[1:3, 0, ::-1] * y[1:3, 0]), rtol=1e-5)
    grads, dx, dy = g.backward(), np.zeros_like(x), np.zeros_like(y)
    dx[1:3, 0], dy[1:3, 0] = y[1:3, 0, ::-1], x[1:3, 0, ::-1]
    assert_array_equal(grads["x"], dx)
    assert_array_equal(grads["y"], dy)


def test_integers_never_widen_a_float():
    b = Builder()
    g = b.build(b.input("x") @ b.input("y"))
    for left, right, result in [("i8", "f4", "f4"), ("f8", "f4", "f8"), ("?", "i8", "f4")]:
        out = g.forward(x=np.ones((2, 3), left), y=np.ones(3, right))
        assert_array_equal(out, np.full(2, 3, result), strict=True)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        ("matmul", [(2, 3), (4, 5)], "inner sizes are 3 and 4"),
        ("matmul", [(3,), (4,)], "inner sizes are 3 and 4"),
        ("matmul", [(), (4, 5)], "at least one axis"),
        ("matmul", [(2, 2, 3), (5, 3, 4)], r"leading axes of shapes \(2, 2, 3\) and \(5, 3, 4\)"),
        ("linear", [(2, 3), (3, 5)], r"\(2, 3\) must end in 5"),
        ("linear", [(), (3, 1)], "must end in 1"),
        ("linear", [(2, 3), (3,)], r"weight must have shape \(out, in\)"),
        ("linear", [(2, 3), (5, 3), (3,)], r"bias must have shape \(5,\)"),
    ],
)
def test_bad_shapes_name_the_node_and_the_cause(op, shapes, message):
    b = Builder()
    g = b.build(getattr(ops, op)(*[b.input(name) for name in "xyz"[: len(shapes)]]))
    with pytest.raises(GraphError, match=f"{op}.*{message}"):
        g.forward(*[np.ones(shape, "float32") for shape in shapes])
    assert g.arena.stats().pinned_bytes == 0
    assert g.forward(*[np.eye(2), np.eye(2), np.zeros(2)][: len(shapes)]).trace() == 2
