"""`ops.grad` against the fast backward, and differentiated again. gradcheck checks the second
derivatives of every op."""

from itertools import product

import numpy as np
import pytest
from support.models import assert_clean, assert_same_bits, builder
from support.primitives import PrimitiveEngine

from arena import Arena
from graph import Builder, Parameter, checkpoint, ops
from graph.core.registry import REGISTRY
from graph.verify.run_sample import as_tuple, is_float, trials, upstream
from graph.verify.tolerances import limits_of


def cases(name, dtype):
    """Each sample with something to differentiate: its function of the float arrays, and those."""
    for trial in trials(REGISTRY[name], dtype, 0):
        floats = {key: x for key, x in trial.inputs.items() if is_float(x)}

        def function(*values, trial=trial, floats=floats):
            given = trial.inputs | dict(zip(floats, values))
            call = trial.call_with(list(given.values()))
            return as_tuple(trial.record.function(*call.args, **call.kwargs))[-1]

        if floats:
            yield function, list(floats.values())


def graph_of(function, count):
    """A new graph has the same dropout masks as the last."""
    b = builder()
    return b.build(function(*[b.input(f"x{i}", requires_grad=True) for i in range(count)]))


def run(function, arrays):
    return as_tuple(graph_of(function, len(arrays)).forward(*arrays))


def first_derivatives(function, arrays):
    """Pairs of a gradient as a value and the same gradient from backward."""
    g = graph_of(function, len(arrays))
    y = g.forward(*arrays)
    if not is_float(y):
        return []
    seed = upstream(y.shape, 0).astype(y.dtype)
    fast = g.backward(seed)
    built = run(lambda *xs: ops.grad(function(*xs), xs, seed), arrays)
    return [(built[int(key[1:])], grad) for key, grad in fast.items()]


@pytest.mark.parametrize("name", sorted(REGISTRY))
def test_the_gradient_in_ops_matches_backward_in_float32(name):
    atol, rtol = limits_of(REGISTRY[name], "float32").gradient
    for function, arrays in cases(name, "float32"):
        for built, fast in first_derivatives(function, arrays):
            np.testing.assert_allclose(built, fast, rtol, atol, equal_nan=False, strict=True)


KINKED = {"relu": 1, "leaky_relu": 1, "abs": 1, "maximum": 2, "minimum": 2, "clip": 3}
SINGULAR = {"hypot": 2, "arctan2": 2, "power": 2}


@pytest.mark.parametrize("name", KINKED | SINGULAR)
def test_kinks_ties_and_zeros_get_the_gradient_of_backward(name):
    points = (-1.0, 0.0, 1.0, 2.0, np.nan) if name in KINKED else (0.0, 1.0, 2.0)
    arrays = list(np.array([*product(points, repeat=(KINKED | SINGULAR)[name])]).T)
    pairs = first_derivatives(REGISTRY[name].function, arrays)
    assert len(pairs) == len(arrays)
    for built, fast in pairs:
        np.testing.assert_allclose(built, fast, 1e-14)


def test_gradients_nest_to_the_fourth_order():
    def derivatives(x):
        found = [ops.logsumexp(ops.stack([x, 0 * x]), 0)]  # softplus
        for _ in range(4):
            found += ops.grad(found[-1], [x])
        return found[1:]

    x = np.linspace(-2, 2, 5)
    s = 1 / (1 + np.exp(-x))
    slope = s * (1 - s)
    expected = s, slope, slope * (1 - 2 * s), slope * (1 - 6 * slope)
    np.testing.assert_allclose(run(derivatives, [x]), expected, atol=1e-14)


def test_mixed_dtypes_shared_operands_and_intermediates():
    def function(narrow, wide, unused):
        middle = narrow * narrow
        return ops.grad(ops.softmax(middle @ wide)[0] * middle.sum(), [narrow, middle, unused])

    arrays = np.float32([1, 2]), np.zeros((2, 2)), np.ones(3)
    for got, expected in zip(run(function, arrays), ([1, 2], [0.5, 0.5]), strict=False):
        np.testing.assert_array_equal(got, np.float32(expected), strict=True)
    np.testing.assert_array_equal(run(function, arrays)[2], np.zeros(3), strict=True)


@pytest.mark.parametrize("engine", ["native", PrimitiveEngine])
def test_a_gradient_penalty_has_the_same_bits_however_it_runs(engine):
    def gradient_of_the_penalty(how):
        b = Builder(Arena(poison=True), engine, check=how == "checked")
        rng = np.random.default_rng(0)
        x, w = b.input("x"), Parameter(rng.normal(size=(4, 4)))
        hidden = checkpoint(lambda x: ops.dropout(ops.gelu(ops.layer_norm(x @ w)), 0.25), x)
        y = ops.attention(hidden, hidden, hidden, 2, causal=True, dropout_p=0.25)
        g = b.build(ops.square(ops.grad(y, x)).mean())
        step = g.compile(backward=True) if how == "compiled" else None
        for given in rng.normal(size=(3, 2, 3, 4)):
            if step is not None:
                step(given)
                continue
            g.forward(given, parallel=how == "parallel")
            g.arena.reset(retain=True)
            g.backward()
        assert_clean(g.arena)
        return w.grad

    replayed = gradient_of_the_penalty("replayed")
    assert replayed.all()
    for how in ("compiled", "checked", "parallel"):
        assert_same_bits(gradient_of_the_penalty(how), replayed)


def test_the_derivatives_of_tanh_keep_their_digits_far_from_zero():
    def derivatives(x):
        found = [ops.tanh(x)]
        for _ in range(4):
            found.append(ops.grad(found[-1], x))
        return found[1:]

    x = np.float32([-30, -9, -1.5, 0.25, 3, 12, 200])
    y, s = np.tanh(np.float64(x)), np.cosh(np.float64(x)) ** -2
    expected = s, -2 * y * s, s * (6 * y**2 - 2), s * y * (16 - 24 * y**2)
    np.testing.assert_allclose(run(derivatives, [x]), expected, 1e-5, 1e-40)
