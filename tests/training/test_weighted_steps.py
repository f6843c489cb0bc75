"""Accumulating by `weight` equals one large batch."""

import numpy as np
import pytest
from support.models import assert_same_bits, builder, tiny_mlp, weights
from support.optimizers import everything

import graph
from graph import BudgetError, GraphError, Parameter, nn, ops, optim


def two_classes(engine="native"):
    b, w = builder(engine), Parameter(np.zeros(2, "float32"))
    y = b.input("y")
    return b.build(ops.cross_entropy(w + ops.zeros((y.shape[0], 2)), y)), w, y


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_calls_of_one_and_three_tokens(engine):
    g, w, y = two_classes(engine)
    step = g.compile(optim.SGD([w], lr=1), accumulate=2, weight=y.shape[0])
    assert step([0]).shape == () and step.accumulated == 1
    step([1, 1, 1])
    assert w.data.tolist() == [-0.25, 0.25]


def padded(dtype="float64"):
    """A model whose loss is the mean over the targets that are not -100, and their count."""
    b, rng = builder(), np.random.default_rng(0)
    hidden = ops.tanh(nn.Linear(5, 7, dtype=dtype, rng=rng)(b.input("x")))
    logits, y = nn.Linear(7, 3, dtype=dtype, rng=rng)(hidden), b.input("y")
    each = ops.cross_entropy(logits, ops.maximum(y, 0), reduction="none")
    g = b.build((each * (y >= 0)).sum() / (count := (y >= 0).sum()))
    return g, optim.AdamW(g.parameters(), 0.1, max_grad_norm=0.2), count


def batches(seed, counts):
    rng = np.random.default_rng(seed)
    for count in counts:
        y = np.where(np.arange(6) < count, rng.integers(0, 3, 6), -100)
        yield rng.normal(size=(6, 5)), y


@pytest.mark.parametrize("accumulate", [1, 3])
def test_updates_flushes_and_norms_are_those_of_the_whole_batch(accumulate):
    (g, opt, count), (alone, twin, _) = padded(), padded()
    step, whole = g.compile(opt, accumulate=accumulate, weight=count), alone.compile(twin)
    for seed, counts in enumerate([(1, 6, 2), (5, 0, 3), (4, 1), (2,), (3, 3, 0)]):
        parts = [*batches(seed, counts[:accumulate])]
        for part in parts:
            step(*part)  # with no targets its loss is NaN, and it must add nothing
        step.flush()
        whole(*map(np.concatenate, zip(*parts)))
        assert step.grad_norm == pytest.approx(whole.grad_norm, 1e-12) and not step.skipped
        for ours, expected in zip(everything(opt), everything(twin)):
            np.testing.assert_allclose(ours, expected, 1e-9, 1e-14)


def test_the_weight_may_be_an_input_of_its_own_and_a_bad_one_changes_nothing():
    b, w = builder(), Parameter(np.zeros(2))
    g = b.build((w * b.input("x")).sum())
    step = g.compile(optim.SGD([w], 1), accumulate=2, weight=b.input("n"), on_nonfinite="skip")
    for _ in range(2):
        with pytest.raises(GraphError, match="weight is negative"):
            step([1.0, 1], -1)
        with pytest.raises(GraphError, match=r"one number, such as a count, but has shape \(2,\)"):
            step([1.0, 1], [1, 2])
        step(x=[4.0, 0] if step.accumulated else [0, 4.0], n=3 if step.accumulated else 1)
    assert w.data.tolist() == [-3, -1]
    for n in 0, 0, 1, np.nan:
        step([1.0, 1], n)
    assert w.data.tolist() == [-3, -1] and step.skipped == 1
    with pytest.raises(GraphError, match="weight must be a value of the graph"):
        g.compile(optim.SGD([w]), weight=3)
    with pytest.raises(GraphError, match="weight needs an optimizer"):
        g.compile(backward=True, weight=w.sum())


def test_the_weights_of_waiting_calls_are_saved(tmp_path):
    first, second = batches(0, (1, 5))
    runs = [padded("float32") for _ in range(2)]
    steps = [g.compile(opt, accumulate=2, weight=count) for g, opt, count in runs]
    steps[0](*first)
    graph.save(tmp_path / "run", *runs[0][:2])
    graph.load(tmp_path / "run", *runs[1][:2])
    assert_same_bits(*[[step(*second), *weights(g)] for step, (g, _, _) in zip(steps, runs)])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("accumulate", [2, 3])
def test_the_least_budget_serves_every_call_and_a_flush(accumulate, weighted):
    g = tiny_mlp()
    opt, batch = optim.AdamW(g.parameters(), max_grad_norm=1), (np.ones((1, 5)), [0])
    options = {"accumulate": accumulate, "weight": g.outputs[0] if weighted else None}

    def run(budget):
        step = g.compile(opt, memory_budget=budget, **options)
        for _ in range(2 * accumulate - 1):
            step(*batch)
        step.flush()

    with pytest.raises(BudgetError) as caught:
        run(1)
    run(least := caught.value.least_bytes)
    with pytest.raises(BudgetError, match=f"{least} bytes"):
        run(least - 1)
