"""A scan gives what the same loop gives when it is unrolled, on every way of running it."""

from collections import namedtuple

import numpy as np
import pytest

import graph
from graph import Builder, GraphError, Node, Parameter, checkpoint, nn, ops, scan, verify


def unrolled(count):
    def loop(body, carry, xs, reverse=False):
        ys = [None] * count
        for t in reversed(range(count)) if reverse else range(count):
            carry, ys[t] = body(carry, tuple(x[t] for x in xs) if isinstance(xs, tuple) else xs[t])
        return carry, ops.stack(ys)

    return loop


def recurrent(loop, x, w, v):
    h, ys = loop(lambda h, x: (ops.tanh(h @ w + x),) * 2, x[0] * 0, x)
    return (h * v).sum() + (ys**2).sum()


def backwards(loop, x, w, v):
    return (loop(lambda h, x: (ops.sin(h @ w) * x, h * v), x[0], x, reverse=True)[1] ** 2).sum()


def swapping(loop, x, w, v):
    (a, b), ys = loop(lambda c, x: ((c[1], c[0] * x), c[0]), (x[0] * v, x[1] @ w), x)
    return (a * b).sum() + ys.sum()


def late_gradient(loop, x, w, v):
    """The parameter reaches the last part of the carry only after three iterations."""
    zero = np.zeros((2, 3))
    return loop(lambda c, x: ((x @ w, c[0] * 2, ops.sin(c[1])), x), (zero,) * 3, x)[0][2].sum()


def unused_parts(loop, x, w, v):
    """No gradient reaches the roots of zero, whose own would be NaN."""

    def body(c, x):
        h = ops.tanh(c[0] @ w + x)
        return (h, ops.sqrt(h * 0) + c[1], c[2] + 1), ops.sqrt(h * 0)

    (h, _, count), _ = loop(body, (x[0], x[0], 0), x)
    return h.sum() * count


def outer_values(loop, x, w, v):
    scaled, ids = w * 2, ops.arange(x.shape[0]) % 3

    def body(h, xs):
        row = ops.embedding(xs[1], scaled) + w[0] + xs[0] / x.shape[0]
        return checkpoint(lambda h: ops.add(ops.layer_norm(h * row, v), [0.1, 0.2, 0.3]), h), v

    h, ys = loop(body, x[0], (x, ids))
    return ops.sin(h).sum() + (ys**2).sum()


def nested(loop, x, w, v):
    def body(h, x):
        last, ys = scan(lambda c, row: (ops.tanh(c @ w + row), c * v), h, x)
        return last, ys

    h, ys = loop(body, v, x)
    return h.sum() + (ys**2).sum()


MODELS = [recurrent, backwards, swapping, late_gradient, unused_parts, outer_values, nested]
X = np.random.default_rng(0).normal(size=(7, 2, 3))


def build(model, loop=scan, wrap=lambda f, *values: f(*values), **options):
    rng, b = np.random.default_rng(1), Builder(**options)
    w, v = Parameter(rng.normal(size=(3, 3))), Parameter(rng.normal(size=3))
    x = b.input("x", requires_grad=True)
    return b.build(wrap(lambda *values: model(loop, *values), x, w, v))


def run(g, x=X):
    loss, dx = g.forward(x), g.backward()["x"]
    return [loss, dx, *take_gradients(g)]


def take_gradients(g):
    grads = [np.zeros(p.shape) if p.grad is None else p.grad.copy() for p in g.parameters()]
    for p in g.parameters():
        p.grad = None
    return grads


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert np.isfinite(a).all()
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12)


def assert_same(found, expected):
    assert [np.asarray(a).tobytes() for a in found] == [np.asarray(b).tobytes() for b in expected]


@pytest.mark.parametrize("model", MODELS)
def test_it_equals_the_unrolled_loop_with_the_same_bits_every_way(model):
    g = build(model)
    g.arena.poison = True
    walked = run(g)
    assert_close(walked, run(build(model, unrolled(7))))
    assert_same(run(g), walked)
    for other in build(model, wrap=checkpoint), build(model, check=True):
        for _ in range(2):
            assert_same(run(other), walked)
        other.arena.assert_unpinned()
    for other in g, build(model, wrap=checkpoint):
        loss = other.compile(backward=True)(X)
        assert_same([loss, *take_gradients(other)], [walked[0], *walked[2:]])
    assert_same([g.forward(X, parallel=True), g.compile()(X)], [walked[0]] * 2)


@pytest.mark.parametrize("model", [recurrent, outer_values, nested])
@pytest.mark.parametrize("wrap", [{}, {"wrap": checkpoint}], ids=["plain", "checkpoint"])
def test_it_runs_on_the_numpy_engine(model, wrap):
    expected, g = run(build(model)), build(model, engine="numpy", **wrap)
    for _ in range(2):
        assert_close(run(g), expected)
    assert_close([g.compile(backward=True)(X), *take_gradients(g)], [expected[0], *expected[2:]])


@pytest.mark.parametrize("model", MODELS)
def test_gradients_nest(model):
    def penalty(loop, x, w, v):
        dx, dw = ops.grad(model(loop, x, w, v), [x, w])
        return (dx**2).sum() + (dw**2).sum() + v.sum()

    assert_close(run(build(penalty), X[:4]), run(build(penalty, unrolled(4)), X[:4]))


def test_the_harnesses_accept_it():
    def product(xs, w):
        return scan(lambda h, x: (ops.tanh(h @ w + x),) * 2, xs[:, 0], xs, axis=1)[1]

    def samples(rng):
        yield verify.Sample(rng.normal(size=(2, 3, 2)), rng.normal(size=(2, 2)))

    assert verify.gradcheck(verify.subject(product, samples)).ok


@pytest.mark.parametrize("count", [0, 1, 4, 5, 9, 11])
def test_every_length_has_the_same_gradients_in_segments(count):
    def model(loop, x, w, v):
        h, ys = loop(lambda h, x: (ops.tanh(h @ w + x),) * 2, v, x)
        return (h**2).sum() + ys.sum()

    x = np.random.default_rng(count).normal(size=(count, 3))
    plain = run(build(model), x)
    assert_same(run(build(model, wrap=checkpoint), x), plain)
    assert count or plain[3].tolist() == (2 * build(model).parameters()[1].data).tolist()


def test_containers_axes_and_a_length():
    State, b = namedtuple("State", "total extra"), Builder()
    x = b.input("x")

    def body(state, xs):
        assert xs["none"] is None
        total = state.total + xs["x"]
        return State(total, {"b": state.extra["b"] * 2, "a": state.extra["a"] + 1}), [total, None]

    first = State(np.zeros((7, 2)), {"a": 0, "b": 1.0})
    state, (sums, nothing) = scan(body, first, {"x": x, "none": None}, axis=-1)
    _, powers = scan(lambda c, _: (c * 3, c), 1, length=x.shape[1] + 2)
    _, doubled = scan(lambda _, x: (None, 2 * x), None, [1, 2, 3])
    assert nothing is None
    found = b.build(sums, state.extra["a"], state.extra["b"], powers, doubled).forward(X)
    np.testing.assert_array_equal(found[0], X.cumsum(-1))
    assert [it.tolist() for it in found[1:]] == [3, 8.0, [1, 3, 9, 27], [2, 4, 6]]


def test_a_number_as_the_carry_takes_the_dtype_of_the_body():
    b = Builder()
    total = b.build(scan(lambda c, x: (c + x, None), 0.1, b.input("x"))[0]).forward(np.ones(2))
    assert (total.dtype, total) == (np.float64, 0.1 + 1 + 1)


def test_each_iteration_has_its_own_masks_which_every_gradient_uses():
    b, drop = Builder(seed=3), nn.Dropout(0.5)
    x = b.input("x", requires_grad=True)

    def masked(x):
        return scan(lambda c, x: (c, (ops.dropout(x), drop(x))), None, x)[1][1]

    y, z = masked(x), checkpoint(masked, x)
    g, ones = b.build((y + 3 * z).sum(), y, z, ops.grad(y, x)), np.ones((5, 64))
    seen = set()
    for _ in range(3):
        _, y, z, dy = g.forward(ones)
        np.testing.assert_array_equal(g.backward()["x"], y + 3 * z)
        np.testing.assert_array_equal(dy, y)
        seen |= {row.tobytes() for row in (*y, *z)}
    assert len(seen) == 30
    drop.eval()
    np.testing.assert_array_equal(g.forward(ones)[1:], [ones] * 3)


class Square(Node):
    needs_inputs = False

    def infer(self, x):
        return x

    def forward(self, x):
        twice = self.empty(x.shape, x.dtype)
        twice[...] = 2 * x
        self.save_for_backward(twice)
        return x * x

    def backward(self, grad, x):
        return grad * self.saved[0]


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("wrap", [lambda f, x: f(x), checkpoint], ids=["plain", "checkpoint"])
def test_a_custom_node_has_saves_for_each_iteration(wrap, check):
    def graph_of(square):
        b, w = Builder(check=check), Parameter(np.full(3, 0.5))

        def inner(h, x):
            return ops.sin(square(b, h * w) + x), None

        def model(x):
            return scan(lambda h, x: scan(inner, h, x), w, x)[0].sum()

        return b.build(wrap(model, b.input("x", requires_grad=True)))

    expected, g = run(graph_of(lambda b, x: x * x)), graph_of(lambda b, x: b.add(Square(), x))
    for _ in range(3):
        assert_close(run(g), expected)
    assert_close([g.compile(backward=True)(X), *take_gradients(g)], expected[::2])
    g.arena.assert_unpinned()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda x: scan(lambda c, x: (c + x, c), 0.0, x),
            r"carry starts with shape \(\).*\(2, 3\)",
        ),
        (lambda x: scan(lambda c, x: ((c[0], x[0]), x), (0, x[0]), x), "part 1 of the carry"),
        (lambda x: scan(lambda c, x: ((c, c), x), 0, x), r"is a value.*\(a value, a value\)"),
        (lambda x: scan(lambda c, x: c, 0, x), r"must return a pair \(carry, y\)"),
        (lambda x: scan(lambda c, x: (c, c), 0, (x, x[1:])), r"one length, not \[6, 7\]"),
        (lambda x: scan(lambda c, x: (c, c), 0, x, length=3), r"one length, not \[3, 7\]"),
        (lambda x: scan(lambda c, x: (c, c), 0, x.sum()), "needs an axis"),
        (lambda x: scan(lambda c, x: (c, x), 0, x, axis=3), "axis 3 is out of range"),
        (lambda x: scan(lambda c, x: (c, c), 0), "give xs or a length"),
        (lambda x: scan(lambda c, x: (c, c), 0, length=-1), "0 or more"),
        (lambda x: scan(lambda c, x: (c, None), None, x), "neither"),
        (lambda x: scan(None, 0, x), "is a function"),
        (lambda x: scan(lambda c, x: (c, x @ x), 0, x), r"scan#\d: matmul#0: cannot multiply"),
        (lambda x: scan(lambda c, x: (c, nn.BatchNorm1d(3)(x)), 0, x), "running statistics"),
    ],
)
def test_bad_use_names_its_cause(make, message):
    b = Builder()
    with pytest.raises(GraphError, match=message):
        b.build(make(b.input("x"))[1]).forward(X)
    b.arena.assert_unpinned()


def test_a_value_that_left_its_body_is_refused():
    b, leaked = Builder(), []
    scan(lambda c, x: (c, leaked.append(x * 2)), 0, b.input("x"))
    with pytest.raises(GraphError, match="return it from the body"):
        b.build(leaked[0])


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("wrap", [lambda f, x: f(x), checkpoint], ids=["plain", "checkpoint"])
def test_a_bad_index_names_both_nodes_and_changes_nothing(engine, wrap):
    b, table = Builder(engine=engine), Parameter(np.ones((4, 2)))

    def model(ids):
        return scan(lambda c, i: (ops.sin(c * ops.embedding(i, table)), None), table[0], ids)[0]

    g = b.build(wrap(model, b.input("ids")).sum())
    step = g.compile(graph.optim.SGD([table], lr=1.0))
    for call in g.forward, g.forward, g.forward, step:
        with pytest.raises(IndexError, match=r"^scan#\d: embedding#0: id 4 is out of range"):
            call(np.array([0, 1, 2, 4, 3]))
        b.arena.assert_unpinned()
        g.forward(np.zeros(5, int))
        g.release_saved()
    assert (table.data == 1).all()


def test_the_checker_names_the_node_of_the_body_that_made_a_nan():
    b = Builder(check=True)
    g = b.build(scan(lambda c, x: (c, ops.maximum(ops.log(x), 0) > 1), 0, b.input("x"))[1])
    with pytest.raises(GraphError, match=r"scan#0: log#0: its output holds"):
        g.forward(X)
