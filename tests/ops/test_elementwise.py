"""What the records' samples do not show: edges, dtypes, saves and errors."""

import numpy as np
import pytest

from arena import Arena
from graph import Builder, GraphError, ops

NAN, INF = np.nan, np.inf


def build(function, arrays, engine="native", frozen=()):
    b = Builder(Arena(poison=True), engine)
    inputs = [
        b.input(f"x{i}", requires_grad=x.dtype.kind == "f" and i not in frozen)
        for i, x in enumerate(arrays)
    ]
    return b.build(function(*inputs))


@pytest.fixture(params=["native", "numpy"])
def run(request):
    """The result, then the gradient of its sum for each float input, with a reset in between."""

    def call(function, *arrays, seed=1.0):
        arrays = [np.asarray(x, "float32") if isinstance(x, list) else x for x in arrays]
        g = build(function, arrays, request.param)
        y = g.forward(*arrays)
        g.arena.reset(retain=True)
        grads = g.backward(np.full_like(y, seed)) if y.dtype.kind == "f" else {}
        return y, *[grads[name] for name in sorted(grads)]

    return call


def assert_equal(got, want):
    assert len(got) == len(want)
    for ours, theirs in zip(got, want):
        np.testing.assert_array_equal(ours, theirs)


def test_a_zero_base_gives_its_exponent_no_gradient(run):
    assert_equal(run(ops.power, [0, 0], [0, 2]), ([1, 0], [0, 0], [0, 0]))


def test_views_inside_a_graph_give_the_contiguous_result(run):
    x = np.random.default_rng(0).normal(size=(19, 37)).astype("float32")
    y, dx = run(lambda x: ops.tanh(x.T[::-1]), x)
    assert_equal((y[::-1].T, dx), run(ops.tanh, x))


@pytest.mark.parametrize(
    "op",
    [
        ops.relu,
        ops.leaky_relu,
        ops.abs,
        lambda x: ops.maximum(x, 0),
        lambda x: ops.maximum(0, x),
        lambda x: ops.minimum(x, 0),
        lambda x: ops.clip(x, 0, 1),
    ],
)
def test_nan_is_never_hidden(run, op):
    assert_equal(run(op, [NAN]), ([NAN], [NAN]))
    assert_equal(run(op, [-2, 2], seed=NAN)[1:], ([NAN, NAN],))


def test_an_infinite_gradient_stops_at_a_closed_relu(run):
    assert_equal(run(lambda x: ops.sqrt(ops.relu(x)), [-1, 4]), ([0, 2], [0, 0.25]))


def test_ties_share_the_gradient_and_a_bound_passes_it(run):
    assert_equal(run(ops.maximum, [1], [1]), ([1], [0.5], [0.5]))
    assert_equal(run(lambda x: ops.clip(x, 0, 1), [-1, 0, 1, 2]), ([0, 0, 1, 1], [0, 1, 1, 0]))


def test_where_takes_nothing_from_the_other_branch(run):
    got = run(ops.where, np.array([True, False]), [1, NAN], [INF, 2])
    assert_equal(got, ([1, 2], [1, 0], [0, 1]))


def test_a_fraction_is_a_true_condition_for_integer_branches(run):
    assert_equal(run(lambda c: ops.where(c, 1, 2), [0.5, 0]), ([1, 2],))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_saturates(run, approximate):
    x = np.array([-1e30, -50, 50, 1e30], "float32")
    assert_equal(run(lambda x: ops.gelu(x, approximate), x), (np.maximum(x, 0), [0, 0, 1, 1]))


def test_binary_cross_entropy_survives_huge_logits(run):
    got = run(lambda x, t: ops.binary_cross_entropy_with_logits(x, t), [1e4, 1e4], [0, 1])
    assert_equal(got[:2], (5e3, [0.5, 0]))


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (lambda x: x * 2.5, "float32", "float32"),
        (lambda x: x * np.float64(2.5), "float32", "float32"),
        (lambda x: x + [1.0, 2.0], "float32", "float32"),  # noqa: RUF005
        (lambda x: x * np.arange(2), "float32", "float32"),
        (lambda x: x * (x > 0), "float32", "float32"),
        (lambda x: x / x.shape[0], "float32", "float32"),
        (lambda x: x * np.ones(2), "float32", "float64"),
        (lambda x: x * 2 % 3 - x**2, "int64", "int64"),
        (lambda x: x / 2, "int64", "float32"),
        (lambda x: x**2.0, "int64", "float32"),
        (lambda x: x**-2, "int64", "float32"),
        (ops.exp, "int64", "float32"),
        (lambda x: x * x, "bool", "bool"),
        (lambda x: -x, "bool", "int64"),
        (lambda x: x < 1, "float64", "bool"),
        (lambda x: x.astype("float32"), "float64", "float32"),
    ],
)
def test_result_and_gradient_dtypes(run, function, given, expected):
    y, *grads = run(function, np.ones(2, given))
    assert y.dtype == expected
    assert all(grad.dtype == given for grad in grads)


def test_large_integers_stay_exact(run):
    assert_equal(run(lambda x: x + 1, np.array([2**62])), ([2**62 + 1],))
    assert_equal(run(lambda x: x == 2**62, np.array([2**62, 2**62 + 1])), ([True, False],))
    assert_equal(run(lambda x: x > 2.0**24, np.array([2**24, 2**24 + 1])), ([False, True],))


def test_one_graph_follows_changing_shapes_and_dtypes():
    g = build(lambda x: x * x.shape[0], [np.ones(1)])
    for n, dtype in ((2, "float32"), (3, "float32"), (3, "float64")):
        want = np.full(n, n, dtype)
        np.testing.assert_array_equal(g.forward(np.ones(n, dtype)), want, strict=True)
        np.testing.assert_array_equal(g.backward(np.ones(n))["x0"], want, strict=True)


@pytest.mark.parametrize(
    ("op", "frozen", "saved"),
    [
        (ops.add, (), 0),
        (ops.multiply, (), 2),
        (ops.multiply, (1,), 1),
        (ops.divide, (1,), 1),
        (ops.divide, (0, 1), 0),
    ],
)
def test_forward_saves_only_what_the_needed_partials_read(op, frozen, saved):
    x = np.ones(256, "float32")
    g = build(op, [x, x], frozen=frozen)
    g.forward(x, x)
    assert g.arena.stats().pinned_bytes == saved * x.nbytes


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + np.ones(4), r"add.*\(3, 1, 2\) and \(4,\) do not broadcast"),
        (lambda x: ops.mse_loss(x, np.ones((3, 2))), "mse_loss.*reshape one to match"),
        (lambda x: ops.mse_loss(x, x, reduction="max"), "mse_loss: reduction is .* not 'max'"),
        (lambda x: ops.gelu(x, "fast"), "gelu: approximate is one of 'none', 'tanh', not 'fast'"),
        (lambda x: ops.leaky_relu(x, x), "leaky_relu: negative_slope must be a number"),
        (ops.clip, "clip: give min, max or both"),
        (lambda x: x.astype("float16"), "astype: engines cannot round to float16"),
        (lambda x: x.astype("complex64"), "astype: complex64 is not"),
    ],
)
def test_bad_input_names_the_op_and_the_cause(run, function, message):
    with pytest.raises(GraphError, match=message):
        run(function, np.ones((3, 1, 2)))
