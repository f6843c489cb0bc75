"""Rounding, fills, padding and repetition against NumPy, at edges that their samples avoid."""

import itertools

import numpy as np
import pytest
from support.models import assert_clean, builder

from graph import GraphError, ops

NAN, INF = np.nan, np.inf
EDGES = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, -0.7, 2**23 - 0.5, 2**23 + 1]
EDGES += [2**52 - 0.5, 2**52 + 1, -1e30, 1e-30, INF, -INF, NAN]
INTEGERS = np.array([0, 5, 15, 25, -15, -25, 26, -26, 149, 150, 2**62 + 1, -(2**62) - 3])
X = np.arange(1.0, 7).reshape(2, 3)


def run(function, *arrays, engine="native"):
    b = builder(engine)
    return b.build(function(*[b.input(f"x{i}") for i in range(len(arrays))])).forward(*arrays)


def gradient(function, x, seed=None):
    b = builder()
    g = b.build(function(b.input("x", requires_grad=True)))
    y = g.forward(x)
    return g.backward(np.ones_like(y) if seed is None else seed)["x"]


def assert_same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_steps_match_numpy_to_the_sign_of_zero(dtype):
    x = np.array(EDGES, dtype)
    for name in ["sign", "floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite"]:
        got, want = run(getattr(ops, name), x), getattr(np, name)(x)
        assert_same(got, want)
        assert_same(np.signbit(got[:-1]), np.signbit(want[:-1]))


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_integers_stay_exact(engine):
    for name in "floor", "ceil", "trunc", "round":
        assert_same(run(getattr(ops, name), INTEGERS, engine=engine), INTEGERS)
    for decimals in 2, -1, -2, -18:
        want = np.array([round(n, decimals) for n in INTEGERS.tolist()])
        assert_same(run(lambda x, d=decimals: round(x, d), INTEGERS, engine=engine), want)
    assert_same(run(lambda x: x // -7, INTEGERS, engine=engine), INTEGERS // -7)
    assert_same(run(ops.sign, INTEGERS, engine=engine), np.sign(INTEGERS))
    assert run(ops.isfinite, INTEGERS, engine=engine).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_to_decimals_matches_numpy_and_cannot_overflow(dtype):
    x = np.array([0.125, 0.375, -2.675, 1250, 1350, INF, NAN], dtype)
    for decimals in 2, 1, -2:
        assert_same(run(lambda x, d=decimals: x.round(d), x), x.round(decimals))
    huge = np.array([np.finfo(dtype).max, -1e30], dtype)
    assert_same(run(lambda x: x.round(9), huge), huge)


def test_a_straight_through_estimator_has_the_gradient_of_the_identity():
    assert_same(gradient(lambda x: ops.floor(x) * ops.sign(x), X / 4), X * 0)
    assert_same(gradient(lambda x: x + ops.stop_gradient(ops.round(x) - x), X / 4), X**0)


@pytest.mark.parametrize(
    "name", ["elu", "selu", "mish", "logsigmoid", "hardtanh", "relu6", "hardsigmoid", "hardswish"]
)
def test_activations_match_pytorch_at_kinks_and_far_out(name):
    torch = pytest.importorskip("torch")
    x = np.array([-1e30, -200, -30, -3, -1, -1e-20, 0, 1, 3, 6, 30, 200, 1e30], "float32")
    op, given = getattr(ops, name), torch.tensor(x, dtype=torch.float64, requires_grad=True)
    want = getattr(torch.nn.functional, name)(given)
    want.sum().backward()
    np.testing.assert_allclose(run(op, x), want.detach(), 1e-6, 1e-37)
    for slope in gradient(op, x), run(lambda x: ops.grad(op(x), x), x):
        np.testing.assert_allclose(slope, given.grad, 1e-5, 1e-37)
    assert np.isfinite(run(lambda x: ops.grad(ops.grad(op(x), x), x), x)).all()


def test_fills_have_the_dtype_asked_for_and_lose_no_digit():
    assert_same(run(lambda: ops.full(2, 0.1, "float64")), np.full(2, 0.1))
    assert_same(run(lambda: ops.full(2, 0.1)), np.full(2, 0.1, "float32"))
    assert_same(run(lambda: ops.zeros((2, 3))), np.zeros((2, 3), "float32"))
    assert_same(run(lambda: ops.ones((), "float64")), np.ones(()))
    assert_same(run(lambda x: ops.full_like(x, -INF), X), np.full_like(X, -INF))
    assert_same(run(lambda x: ops.full_like(x, x.shape[1]), X), np.full_like(X, 3))
    assert_same(gradient(lambda x: ops.full_like(x, x.sum()) + ops.ones_like(x), X), X**0 * 6)


@pytest.mark.parametrize(
    "args", [(2.5,), (-1, 1, 0.1), (1, 0, -0.3), (0.1, 0.4, 0.1), (3, 1.0), (10**9, 10**9 + 3)]
)
def test_float_ranges_have_numpys_length_and_are_rounded_once(args):
    want, wide = np.arange(*args, dtype=float), run(lambda: ops.arange(*args, dtype="float64"))
    np.testing.assert_allclose(wide, want, 1e-15, 1e-15, strict=True)
    assert_same(run(lambda: ops.arange(*args, dtype="float32")), wide.astype("float32"))


def test_a_range_is_int64_unless_an_argument_is_a_float():
    assert_same(run(lambda: ops.arange(0, 1, 0.5)), np.array([0, 0.5], "float32"))
    assert_same(run(lambda: ops.arange(2.5, dtype=int)), np.arange(3))
    assert_same(run(lambda: ops.arange(2**62, 2**62 + 2)), 2**62 + np.arange(2))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_of_every_width_matches_numpy(mode):
    b = builder()
    x, like = b.input("x", requires_grad=True), b.input("like")
    g = b.build(ops.pad(x, ((like.shape[0], 1), (0, like.shape[0])), mode))
    for shape, width in itertools.product([(1, 3), (2, 1), (3, 2)], (0, 1, 2, 3, 7)):
        places = np.arange(1, np.prod(shape) + 1).reshape(shape)
        want = np.pad(places, ((width, 1), (0, width)), mode)
        assert_same(g.forward(places * 1.0, np.empty(width)), want * 1.0)
        seed = np.arange(want.size).reshape(want.shape) * 1.0
        assert_same(g.backward(seed)["x"], np.bincount(want.flat, seed.flat)[places])


@pytest.mark.parametrize(
    "form", [2, (1,), (1, 2), [[1, 2]], ((1,), (2,)), ((1, 2), (3, 0)), np.array([[0, 1], [2, 3]])]
)
def test_each_form_of_widths_and_constants(form):
    want = np.pad(X, form, constant_values=form)
    assert_same(run(lambda x: ops.pad(x, form, constant_values=form), X), want)


def test_widths_by_axis():
    assert_same(run(lambda x: ops.pad(x, {-1: (2, 0)}), X), np.pad(X, ((0, 0), (2, 0))))


SYMBOLIC = {
    "roll": lambda m, x: m.roll(x, (x.shape[0], -1, 2), (1, 1, 0)),
    "roll by several shifts": lambda m, x: m.roll(x, (1, x.shape[0])),
    "roll along several axes": lambda m, x: m.roll(x, 1, (0, 1)),
    "tile": lambda m, x: m.tile(x.T, (x.shape[0], 1, 2)),
    "repeat": lambda m, x: x[:, ::-1].repeat(x.shape[0], 1),
    "repeat each": lambda m, x: m.repeat(x, np.array([2, 0, 1]), 1),
    "tril": lambda m, x: m.tril(x, x.shape[1] - x.shape[0]),
    "triu": lambda m, x: m.triu(m.full_like(x, -INF), 1),
    "full": lambda m, x: m.full((x.shape[0], 2), x.shape[0] / 2, "float64"),
    "arange": lambda m, x: m.arange(0, x.shape[0], 0.5, dtype="float64"),
    "pad to a length": lambda m, x: m.pad(x, ((0, 6 - x.shape[0]), (0, 0))),
    "flip of a view": lambda m, x: m.flip(m.pad(m.flip(x.T, 0) * 2, 1), 1),
    "methods": lambda m, x: (+x)[None].squeeze(0).swapaxes(0, 1).clip(2, 9).flatten().cumsum() // 2,
    "reductions": lambda m, x: (x > 3).any(0) + (x > 1).all(0) * 2 + x.argmax(1).sum(),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_one_graph_follows_symbolic_sizes(name):
    b = builder()
    g = b.build(SYMBOLIC[name](ops, b.input("x")))
    step = g.compile()
    for rows in 1, 4:
        x = np.arange(1.0, 3 * rows + 1).reshape(rows, 3)
        for call in g.forward, g.forward, step:
            assert_same(call(x), SYMBOLIC[name](np, x))


def test_views_launch_nothing():
    b = builder()
    viewed = ops.flip(b.input("x"), 0).unsqueeze(1).squeeze().flatten(1)
    assert len(b.build(viewed * 2).compile().profile(X).rows) == len(
        b.build(b.input("y") * 2).compile().profile(y=X).rows
    )


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_one_hot_refuses_an_index_out_of_range(engine, index):
    b = builder(engine)
    g = b.build(ops.one_hot(b.input("ids"), b.input("x").shape[1]))
    for call in g.forward, g.forward, g.forward, g.compile():
        with pytest.raises(IndexError, match=rf"one_hot#\d: index {index} is out of range.* 3\n"):
            call([0, index], X)
        assert_same(call([2, 0], X), np.array([[0, 0, 1], [1, 0, 0]]))
    assert_clean(b.arena)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.pad(x, (1, 2, 3)), r"pad: pad_width is one number, one \(before, after\)"),
        (lambda x: ops.pad(x, [(1, 1)] * 3), r"has 3 pairs, but shape \(2, 3\) has 2 axes"),
        (lambda x: ops.pad(x, (1, -1)), "pad_width cannot be negative, as -1 is"),
        (lambda x: ops.pad(x, {1: 1, -1: 2}), "pad_width names an axis .* twice"),
        (lambda x: ops.pad(x, 1, "replicate"), "mode is one of 'constant', 'edge'"),
        (lambda x: ops.pad(x, 1, "edge", 5), "constant_values is for the mode 'constant'"),
        (lambda x: ops.pad(x[:0], 1, "wrap"), "cannot extend an empty axis"),
        (lambda x: ops.pad(x.astype(int), 1, constant_values=NAN), "fits int64, not nan"),
        (lambda x: ops.roll(x, (1, 2, 3), (0, 1)), "must have one length"),
        (lambda x: ops.tile(x, -1), "cannot repeat anything -1 times"),
        (lambda x: x.repeat([1, 2], 1), "repeats has 2 counts for 3 elements"),
        (lambda x: x.repeat(x.argmax()), "a shape cannot depend on data"),
        (lambda x: ops.tril(x[0]), r"tril#\d: it takes matrices"),
        (lambda x: ops.one_hot(x, 7), "indices must be integers, not float64"),
        (lambda x: ops.one_hot(x.astype(int), -1), "num_classes must be given"),
        (lambda x: x.squeeze(0), r"axis 0 of shape \(2, 3\) must have size 1"),
        (lambda x: ops.expand_dims(x, (0, -4)), "must be another of the 4 axes"),
        (lambda x: x.flatten(1, 0), "start_dim 1 comes after end_dim 0"),
        (lambda x: x.round(400), "decimals is -308 to 308 for float64"),
        (lambda x: ops.full((3,), x), r"shape \(2, 3\) does not broadcast to \(3,\)"),
        (lambda x: ops.zeros_like(x, "float16"), "zeros_like: engines cannot round to float16"),
        (lambda x: ops.zeros(x.shape), r"take x.shape\[i\] for each axis"),
        (lambda x: x * ops.arange(0, 1, 0.5, int), "cannot count from 0 to 1 in int64 steps of"),
        (lambda x: x * ops.arange(INF), "cannot count from 0 to inf"),
        (lambda x: ops.hardtanh(x, 2, 1), "min_val 2 must be at most max_val 1"),
    ],
)
def test_bad_input_names_the_cause(function, message):
    with pytest.raises(GraphError, match=message):
        run(function, X)
