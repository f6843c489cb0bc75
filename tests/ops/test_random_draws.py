"""The distributions of the draws, and when their numbers change and when they must not."""

import math

import numpy as np
import pytest
from support.models import assert_clean, assert_same_bits, builder
from support.primitives import PrimitiveEngine
from support.replays import replayed, walking

import graph
from graph import GraphError, Parameter, checkpoint, ops

INF, NAN = np.inf, np.nan
COUNT = 100_000
LOGITS = np.linspace(-2, 2, 300, dtype="float32").reshape(3, 100)


def drawn(value, seed=0):
    return builder(seed=seed).build(value).forward()


def assert_uniform(u):
    """The Kolmogorov-Smirnov test, at a level of 0.1%."""
    steps = (np.arange(u.size) + 0.5) / u.size
    assert np.abs(np.sort(u, axis=None) - steps).max() < 1.95 / math.sqrt(u.size)


def assert_counts(counts, expected):
    """Pearson's statistic is within four standard deviations of its mean."""
    freedom = counts.size - 1
    assert abs(((counts - expected) ** 2 / expected).sum() - freedom) < 4 * math.sqrt(2 * freedom)


def assert_independent(u, v):
    cells = (u * 16).astype(int) * 16 + (v * 16).astype(int)
    assert_counts(np.bincount(cells, minlength=256), u.size / 256)


def normal_cdf(z):
    return drawn((1 + ops.erf(z.astype(float) / math.sqrt(2))) / 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform(dtype):
    u = drawn(ops.uniform(size=COUNT, dtype=dtype))
    assert u.dtype == dtype
    assert 0 <= u.min() < u.max() < 1
    assert_uniform(u)
    assert_uniform((drawn(ops.uniform(-3, 5, COUNT, dtype), seed=1) + 3) / 8)
    assert_independent(u[:-1], u[1:])


def test_a_float64_uniform_has_more_bits_than_a_float32():
    assert_uniform(drawn(ops.uniform(size=COUNT, dtype="float64")) * 2**24 % 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal(dtype):
    z = (drawn(ops.normal(2, 3, COUNT, dtype)) - 2) / 3
    assert z.dtype == dtype
    u = normal_cdf(z)
    assert_uniform(u)
    assert_independent(u[:-1], u[1:])
    beyond_three = COUNT * math.erfc(3 / math.sqrt(2))
    assert abs((np.abs(z) > 3).sum() - beyond_three) < 4 * math.sqrt(beyond_three)


def test_nodes_calls_and_seeds_are_independent():
    first, second = ops.uniform(size=20_000), ops.uniform(size=20_000)
    g = builder().build(first, second)
    (u, other_node), (next_call, _) = g.forward(), g.forward()
    for v in other_node, next_call, drawn(first, seed=1):
        assert_independent(u, v)


@pytest.mark.parametrize("classes", [5, 64, 65, 4097, 50_257])
def test_categorical_follows_softmax_and_never_draws_minus_infinity(classes):
    rng, count = np.random.default_rng(classes), 2000
    logits = np.full(classes, -INF, "float32")
    alive = np.unique([0, classes - 1, *rng.integers(0, classes, 40)])
    logits[alive] = 1e4 + rng.uniform(-1, 1, alive.size)
    counts = np.bincount(drawn(ops.categorical(logits, count)), minlength=classes)
    assert counts[alive].sum() == count
    weights = np.exp(logits[alive] - logits.max())
    assert_counts(counts[alive], count * weights / weights.sum())


def test_each_row_draws_by_itself():
    pairs = drawn(ops.categorical(np.zeros((10_000, 2, 8), "float32")))
    assert_counts(np.bincount(pairs[:, 0] * 8 + pairs[:, 1]), 10_000 / 64)
    assert_same_bits(drawn(ops.categorical(np.where(np.eye(70), -1e30, -INF))), np.arange(70))


def test_rare_classes_keep_their_share_of_a_large_vocabulary():
    """Each of them is below the rounding error of a float32 sum that has reached one."""
    logits = np.r_[0, np.full(250_000, math.log(4e-8))].astype("float32")
    found = drawn(ops.categorical(logits, 10_000))
    assert abs(np.count_nonzero(found) - 99) < 40
    assert abs(np.count_nonzero(found % 2) - 50) < 28


def three_draws(engine="native", wrap=lambda f, x: f(x)):
    b, weight = builder(engine, seed=7), Parameter(LOGITS, "weight")

    def noisy(w):
        u, z = ops.uniform(size=(w.shape[0], 1)), ops.normal(w, ops.exp(w))
        return ops.sin(u * z).sum(), u, z, ops.categorical(w + u)

    return b.build(*wrap(noisy, weight))


def calls(g, step=None, count=4):
    found = []
    for _ in range(count):
        (weight,) = g.parameters()
        weight.grad = None
        found.append([*(step or g.forward)()])
        if step is None:
            g.backward()
        found[-1].append(weight.grad.copy())
    return found


@pytest.mark.parametrize("training", [True, False])
def test_every_way_to_run_draws_the_same_fresh_numbers(training):
    graphs = walked, warm, recomputed, compiled, forward_only = [
        walking(three_draws()),
        three_draws(),
        three_draws(wrap=checkpoint),
        three_draws(wrap=checkpoint),
        three_draws(),
    ]
    for g in graphs:
        g.training = training
    want, step = calls(walked), forward_only.compile()
    assert len({found[2].tobytes() for found in want}) == len(want)
    assert len({found[3].tobytes() for found in want}) == len(want)
    assert_same_bits(calls(warm), want)
    assert_same_bits(calls(recomputed), want)
    assert_same_bits(calls(compiled, compiled.compile(backward=True)), want)
    assert_same_bits([[*step()] for _ in want], [found[:-1] for found in want])
    warm.forward()
    assert replayed(warm)


@pytest.mark.parametrize("engine", ["numpy", PrimitiveEngine])
def test_engines_draw_the_same_numbers(engine):
    for (_, u, z, classes, _), want in zip(calls(three_draws(engine)), calls(three_draws())):
        assert_same_bits([u, classes], [want[1], want[3]])
        np.testing.assert_allclose(z, want[2], 1e-5, 1e-6)  # log and sin round differently


def test_each_iteration_of_a_scan_draws_afresh():
    def body(carry, logits):
        return carry, (ops.uniform(), ops.categorical(logits))

    u, classes = drawn(graph.scan(body, ops.zeros(()), ops.zeros((2000, 8)))[1])
    assert_uniform(u)
    assert_counts(np.bincount(classes), 2000 / 8)


def test_a_saved_file_resumes_the_draws(tmp_path):
    first, resumed = three_draws(), three_draws()
    calls(first)
    graph.save(tmp_path / "state", first)
    graph.load(tmp_path / "state", resumed)
    assert_same_bits(calls(resumed), calls(first))


def test_dropout_still_rests_in_evaluation():
    x = np.ones(50, "float32")
    g = builder().build(ops.dropout(x), ops.uniform())
    g.training = False
    assert_same_bits(g.forward()[0], x)

    steady, interrupted = (builder().build(ops.dropout(x)) for _ in "12")
    interrupted.training = False
    interrupted.forward()
    interrupted.training = True
    assert_same_bits(interrupted.forward(), steady.forward())


def test_the_gradient_of_a_draw_uses_the_noise_that_it_drew():
    scale = Parameter(np.full(5, 2.0))
    z = ops.normal(0, scale)
    found, slope = builder().build(z, ops.grad(z, scale)).forward()
    assert_same_bits(slope, found / 2)


@pytest.mark.parametrize(
    ("row", "fault"),
    [([0, NAN], "holds nan"), ([INF, 0], "holds inf"), ([-INF] * 2, "is all -inf")],
)
def test_logits_without_probabilities_are_refused_and_use_up_no_draw(row, fault):
    def sampler():
        b = builder()
        return b.build(ops.categorical(b.input("logits"), 20))

    g, untroubled, good = sampler(), sampler(), np.zeros((2, 2))
    for call in g.forward, g.forward, g.forward, g.compile():
        with pytest.raises(GraphError, match=f"categorical#0: row 1 of the logits {fault}"):
            call(np.array([[0, 0], row]))
        assert_same_bits(call(good), untroubled.forward(good))
    assert_clean(g.arena)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: ops.uniform(2, 1), "low 2.0 must be at most high 1.0"),
        (lambda: ops.uniform(0, INF), "high must be finite"),
        (lambda: ops.uniform(dtype="int64"), "it draws floats"),
        (lambda: ops.normal(0, -1), "scale must be a number, at least 0"),
        (lambda: ops.normal(np.ones((2, 3)), size=3), r"do not broadcast to the size \(3,\)"),
        (lambda: ops.normal(size=2.5), "a size must be a whole number"),
        (lambda: ops.categorical(np.ones((2, 0))), "no classes"),
        (lambda: ops.categorical(np.ones(3), -1), "negative size"),
    ],
)
def test_bad_input_names_the_cause(draw, message):
    with pytest.raises(GraphError, match=message):
        drawn(draw())
