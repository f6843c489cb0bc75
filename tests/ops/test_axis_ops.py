"""Sorts, running sums and products, scatters, `any` and `all`, where their samples cannot go: ties,
NaN, zeros, repeated indices and bad arguments."""

import numpy as np
import pytest
from support.models import assert_clean, builder

from graph import GraphError, ops

NAN, INF = np.nan, np.inf
ENGINES = pytest.mark.parametrize("engine", ["native", "numpy"])
SPECIAL = np.array([[1, NAN, -INF, 1, NAN, INF], [0.0, -0.0, 2, -0.0, 2, 0.0]], "float32")


def run(function, *arrays, engine="native"):
    b = builder(engine)
    return b.build(function(*[b.input(f"x{i}") for i in range(len(arrays))])).forward(*arrays)


def assert_equal(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


@ENGINES
@pytest.mark.parametrize("name", ["argmax", "argmin", "sort", "argsort", "cumsum", "any", "all"])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_ties_and_nan_are_as_in_numpy(engine, name, axis):
    options = {"kind": "stable"} if "sort" in name else {}
    got = run(lambda x: getattr(ops, name)(x, axis), SPECIAL, engine=engine)
    assert_equal(got, getattr(np, name)(SPECIAL, axis, **options))


@ENGINES
def test_nan_is_the_largest_and_ties_keep_their_order_from_either_end(engine):
    def function(x):
        return ops.argsort(x, descending=True), *ops.topk(x, 3), ops.topk(x, 5, largest=False)[1]

    order, values, largest, smallest = run(function, SPECIAL, engine=engine)
    assert order.tolist() == [[1, 4, 5, 0, 3, 2], [2, 4, 0, 1, 3, 5]]
    assert_equal(largest, order[:, :3])
    assert_equal(values, np.array([[NAN, NAN, INF], [2, 2, 0]], "float32"))
    assert smallest.tolist() == [[2, 0, 3, 5, 1], [0, 1, 3, 5, 2]]


def test_k_may_be_a_symbolic_size():
    b = builder()
    x = b.input("x")
    g = b.build(ops.topk(x, x.shape[0] // 2).values)
    for n in (4, 7, 4, 7, 1):
        assert g.forward(np.arange(n)).tolist() == [*range(n)][::-1][: n // 2]


def test_a_long_float32_sum_does_not_drift():
    x = np.full(50_000, 0.1, "float32")
    assert_equal(run(ops.cumsum, x), x.cumsum(dtype="float64").astype("float32"))


@ENGINES
def test_a_product_with_zeros_has_exact_derivatives_to_the_third_order(engine):
    def derivatives(x):
        found = [ops.cumprod(x)[-1]]  # abcd, whose derivatives are taken by a, b and c in turn
        for i in range(3):
            found.append(ops.grad(found[-1], x)[i])
        return ops.stack(found)

    for a, b, c, d in [(0, 2, 3, 5), (0, 0, 3, 5), (0, 0, 0, 5), (7, 2, 0, 5), (7, 2, 3, 0)]:
        got = run(derivatives, np.array([a, b, c, d], float), engine=engine)
        assert got.tolist() == [a * b * c * d, b * c * d, c * d, d]


@ENGINES
def test_the_last_of_equal_indices_wins_and_alone_has_a_gradient(engine):
    b = builder(engine)
    x, values = b.input("x", requires_grad=True), b.input("values", requires_grad=True)
    g = b.build(ops.scatter(x, 0, [2, 0, -2, 0], values))
    for _ in range(3):  # walked, recorded and replayed
        assert g.forward(x=np.arange(4.0), values=[5.0, 6, 7, 8]).tolist() == [8, 1, 7, 3]
        grads = g.backward(np.array([10.0, 20, 30, 40]))
        assert grads["x"].tolist() == [0, 20, 0, 40] and grads["values"].tolist() == [0, 0, 30, 10]


def test_a_scatter_promotes_as_arithmetic_does():
    def function(x):
        counts = x.astype("int64")
        wide = np.array([0.1])
        return [ops.scatter_add(to, 0, [1], it) for to, it in [(x, 2), (counts, 0.5), (x, wide)]]

    narrow, halves, wide = run(function, np.ones(2, "float32"))
    assert_equal(narrow, np.array([1, 3], "float32"))
    assert_equal(halves, np.array([1, 1.5], "float32"))
    assert_equal(wide, np.array([1, 1.1]))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: ops.scatter(x, 1, [[3]], 1), "scatter#0: index 3 is out of range"),
        (lambda x: ops.scatter_add(x, 0, [[-3]], 1), "scatter_add#0: index -3 is out of range"),
        (lambda x: ops.scatter(x[:, :0], 1, [[0]], 1), "index 0 is out of range"),
        (lambda x: ops.scatter(x, 1, [0], 1), "must have the same rank"),
        (lambda x: ops.scatter(x, 1, x, 1), "indices must be integers"),
        (lambda x: ops.scatter(x, 1, [[0]] * 3, 1), r"indices \(3, 1\) are larger than x \(2, 3\)"),
        (lambda x: ops.scatter(x, 1, [[0, 1, 2]], x[:, :2]), r"values \(2, 2\) do not cover"),
        (lambda x: ops.scatter(x, [[0]], 1, 1), "scatter: axis must be a whole number"),
        (lambda x: ops.topk(x, 4), r"topk#0: k is 4, and axis -1 of shape \(2, 3\) has 3 values"),
        (lambda x: ops.topk(x, -1), "topk: k must be at least 0"),
        (lambda x: ops.topk(x, x.shape[0] / 2), "k must be a whole number"),
        (lambda x: ops.argmax(x[:0], 0), "argmax#1: .* has no values along axis 0"),
        (lambda x: ops.argmin(x, (0, 1)), "argmin: axis must be a whole number"),
        (lambda x: ops.sort(x, 2), "sort#0: axis 2 is out of range"),
        (lambda x: ops.cumprod(x, -3), "cumprod#0: axis -3 is out of range"),
        (lambda x: ops.any(x, 2), "any#0: axis 2 is out of range"),
    ],
)
def test_bad_use_names_its_cause(function, words):
    b = builder()
    with pytest.raises(GraphError, match=words):
        b.build(function(b.input("x"))).forward(np.ones((2, 3)))
    assert_clean(b.arena)
