"""Indexing by arrays, against NumPy."""

import numpy as np
import pytest
from support.against_torch import assert_close, ours
from support.models import assert_clean, builder

from graph import GraphError, Parameter, ops
from graph.verify.run_sample import upstream

X = np.arange(24.0).reshape(2, 3, 4)
CASES = 300


def random_index(rng, shape):
    """Mostly valid: the arrays broadcast, unless a mask has another count of true elements."""
    parts, axis, common = [], 0, [(), (2,), (3, 2), (0,)][rng.choice(4, p=[0.1, 0.5, 0.35, 0.05])]
    while axis < len(shape) and rng.random() < 0.93:
        n, kind = shape[axis], rng.integers(8)
        if kind == 0:
            parts.append(None)
            continue
        if kind == 1 and not any(part is ... for part in parts):
            parts.append(...)
            axis += rng.integers(len(shape) - axis + 1)
            rest = random_index(rng, shape[axis:])
            return (*parts, *[part for part in rest if part is not ...])
        if kind == 2:
            parts.append(int(rng.integers(-n, n)))
        elif kind == 3:
            parts.append(slice(int(rng.integers(-n, n)), None, int(rng.choice([1, -1, 2]))))
        elif kind == 4:
            parts.append(rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.5)
            axis += parts[-1].ndim - 1
        else:
            sizes = [rng.choice([size, size, 1]) for size in common[rng.integers(2) :]]
            parts.append(rng.integers(-n, n, sizes))
        axis += 1
    return tuple(parts)


def index_in_every_form(rng, x, index):
    """The result and gradient, with each integer array given as an input, an array or a list."""
    forms = [rng.integers(3) if isinstance(part, np.ndarray) else 1 for part in index]
    fed = [at for at, form in enumerate(forms) if form == 0 and index[at].dtype != bool]

    def function(x, *inputs):
        parts = [part.tolist() if form == 2 else part for part, form in zip(index, forms)]
        for at, value in zip(fed, inputs):
            parts[at] = value
        return x[tuple(parts)]

    return ours(function, x, *[index[at] for at in fed])


def test_random_indices_give_what_numpy_gives():
    rng, compared = np.random.default_rng(0), 0
    for _ in range(CASES):
        x = rng.normal(size=rng.integers(1, 5, rng.integers(1, 5)))
        index = random_index(rng, x.shape)
        try:
            want = x[index]
        except IndexError:
            with pytest.raises(GraphError, match=r"slice.*(out of range|do not broadcast|axes)"):
                index_in_every_form(rng, x, index)
            continue
        if want.size and want.ndim <= 8:
            compared += 1
            grad = np.zeros_like(x)
            np.add.at(grad, index, upstream(want.shape, 0))
            assert_close(index_in_every_form(rng, x, index), [want, grad], what=(x.shape, index))
    assert compared > CASES / 2


@pytest.mark.parametrize(
    "index",
    [
        np.s_[0, :, [1, 2]],  # the integer counts as an array, so their axis comes first
        np.s_[:, 0, [1, 2]],
        np.s_[:, [0, 1], ..., [1, 2]],  # an empty ... separates too
        np.s_[:, [0, 1], None, [1, 2]],
        np.s_[[], 1],
        np.s_[:, np.zeros((3, 4), bool)],
        np.s_[:, (2, 0)],
        np.s_[:, range(2)],
        np.s_[np.array([1, 0], "uint8")],
        X > 7,
    ],
)
def test_the_corners_of_numpys_rules(index):
    np.testing.assert_array_equal(ours(lambda x: x[index], X)[0], X[index], strict=True)


def test_sizes_may_be_symbolic_beside_arrays():
    def function(x, ids):
        return x[ops.arange(x.shape[0]), x.shape[1] - 1, ids]

    np.testing.assert_array_equal(ours(function, X, np.array([3, -2]))[0], [11, 22])


def test_repeated_indices_add_in_their_order():
    x = Parameter(np.zeros((2, 2), "float32"))
    g = builder().build(x[[1, 1, 1, 1], [0, -2, 0, 0]])
    g.forward()
    g.backward(np.array([1e8, 1, -1e8, 0.5], "float32"))
    assert x.grad.tolist() == [[0, 0], [0.5, 0]]


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize(
    ("function", "bad", "limit"),
    [
        (lambda x, i: x[i], 2, 2),
        (lambda x, i: x[:, i], -4, 3),
        (lambda x, i: x[[0], i], 3, 3),  # as one flat index it would be x[1, 0]
        (lambda x, i: x[[1], :, i], -5, 4),
        (lambda x, i: x[:, i, [0]], 2**62, 3),
        (lambda x, i: x[i, :0], 5, 2),
        (lambda x, i: ops.take(x, i), 24, 24),
    ],
)
def test_an_index_out_of_range_is_named(function, bad, limit, engine):
    b = builder(engine)
    g = b.build(function(b.input("x"), b.input("i")))
    for run in (g.forward, g.forward, g.compile()):
        with pytest.raises(IndexError, match=f"index {bad} is out of range.* {limit}\n"):
            run(X, np.array([0, bad]))
        run(X, np.array([0, 1]))
    g.release_saved()
    assert_clean(g.arena)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x > 0], "run-time mask.*ops.where"),
        (lambda x: x[[0, 1], x[0, :, 0] > 0], "run-time mask.*ops.where"),
        (lambda x: x[[0.0, 1.0]], "integers, not float"),
        (lambda x: x[:, [True, False]], "mask has size 2 along an axis of size 3"),
        (lambda x: x[[0, 1], [0, 1, 2]], r"\(2,\) and \(3,\) do not broadcast"),
        (lambda x: x[[0], [0], [0], [0]], "4 indices are too many"),
        (lambda x: x[True], "cannot index with bool"),
        (lambda x: x[np.array(True)], r"mask of shape \(\)"),
        (lambda x: x[[0, x.shape[0] - 1]], "cannot be read as an array"),
        (lambda x: x[: x.sum()], "a slice takes whole numbers and sizes, not Value"),
        (lambda x: ops.take(x, [0], 3), "axis 3 is out of range"),
    ],
)
def test_bad_indices(function, message):
    with pytest.raises(GraphError, match=message):
        ours(function, X)
