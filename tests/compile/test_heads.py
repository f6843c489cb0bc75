"""A head and its cross-entropy run in tiles, with the bits of `forward` and `backward`."""

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
from support.heads import BATCH, CLASSES, SMALL, TIME, WIDTH, batch, model, whole_logits
from support.models import Cube, assert_same_bits, grads, uncompiled_step, weights
from support.plans import assert_sound
from support.thread_ranks import on_ranks

from graph import Builder, Parameter, ops, optim
from graph.compile.ir import flops_of
from graph.compile.passes import heads
from graph.compile.plan import BudgetError
from graph.distributed import buckets
from graph.engines.errors import BadIndexError

CLASS_WEIGHTS = np.linspace(0.5, 2, CLASSES, dtype="float32")


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(heads, "TILINGS", (SMALL,))


def products(plan):
    return sum(map(flops_of, plan.trace.instructions)) // (2 * BATCH * TIME * WIDTH * CLASSES)


def trained(ignored=0.2, **options):
    """The plan of a step, once it has matched the uncompiled calls."""
    g, twin = model(**options), model(**options)
    step = g.compile(optim.SGD(g.parameters(), lr=1.0))
    plain = uncompiled_step(twin, optim.SGD(twin.parameters(), lr=1.0))
    for seed in range(2):
        assert_same_bits(step(**batch(seed, ignored)), plain(**batch(seed, ignored)))
    assert_same_bits(weights(g), weights(twin))
    assert_sound(step.plan)
    return step.plan


def loss_with(**options):
    return lambda logits, y: ops.cross_entropy(logits, y, **options)


def masked(logits, y):
    mask = (y % 3 > 0).astype("float32")
    return (ops.cross_entropy(logits, y, reduction="none") * mask).sum() / mask.sum()


def with_accuracy(logits, y):
    return [ops.cross_entropy(logits, y), (ops.argmax(logits, -1) == y).sum()]


def without_bias(x, weight, bias):
    return ops.linear(x, weight)


ONE_STAGE = {
    "bias": {},
    "no bias": {"head": without_bias},
    "written out": {"head": lambda x, w, b: x @ w.T + b},
    "tied": {"tied": True},
    "all ignored": {"ignored": 1},
    "float64": {"dtype": "float64"},
    "bfloat16": {"dtype": "bfloat16", "tied": True},
    "widened": {
        "dtype": "bfloat16",
        "loss": lambda z, y: ops.cross_entropy(z.astype("float32"), y),
    },
    "sum": {"loss": loss_with(reduction="sum", ignore_index=-100)},
    "masked": {"loss": masked},
    "scaled and added": {"loss": lambda z, y: 0.3 * ops.cross_entropy(z, y) + y.sum()},
    "smoothed": {"loss": loss_with(label_smoothing=0.1, weight=CLASS_WEIGHTS)},
    "shifted": {"loss": lambda z, y: ops.cross_entropy(z[:, :-1], y[:, 1:])},
    "after a prompt": {"loss": lambda z, y: ops.cross_entropy(z[:, 5:], y[:, 5:])},
    "soft targets": {"loss": lambda z, y: ops.cross_entropy(z, ops.softmax(z / 2, -1))},
    "two products": {
        "head": lambda x, w, b: (
            ops.linear(x[..., :3], w[:, :3]) + ops.linear(x[..., 3:], w[:, 3:], b)
        )
    },
    "capped": {"loss": lambda z, y: ops.cross_entropy(3 * ops.tanh(z / 3), y)},
    "padded classes": {"loss": lambda z, y: ops.cross_entropy(z[..., 2:-3], y % 2000)},
    "two losses": {"loss": lambda z, y: ops.cross_entropy(z, y) + ops.cross_entropy(z, y % 9)},
    "accuracy": {"loss": with_accuracy},
}
TWO_STAGES = {
    "squared": lambda z, y: ops.cross_entropy(z, y) ** 2,
    "by sequence": lambda z, y: ops.sigmoid(ops.selected_log_prob(z, y % 9).mean(1) / 9).sum(),
    "z-loss": lambda z, y: ops.cross_entropy(z, y) + (ops.logsumexp(z, -1) ** 2).mean(),
}
WHOLE = {
    "summed over rows": lambda z, y: ops.cross_entropy(z - z.mean((0, 1)), y),
    "rows mixed": lambda z, y: ops.cross_entropy(z + z[:, ::-1], y),
    "custom node": lambda z, y: ops.cross_entropy(Builder().add(Cube(), z), y),
}


@pytest.mark.parametrize("name", ONE_STAGE)
def test_no_product_is_computed_twice(small_tiles, name):
    plan = trained(**ONE_STAGE[name])
    assert (whole_logits(plan), products(plan)) == (0, 3)


@pytest.mark.parametrize("name", TWO_STAGES)
def test_a_gradient_that_waits_for_the_loss_makes_the_logits_again(small_tiles, name):
    plan = trained(loss=TWO_STAGES[name])
    assert (whole_logits(plan), products(plan)) == (0, 4)


@pytest.mark.parametrize("name", WHOLE)
def test_logits_that_are_needed_whole_stay_so(small_tiles, name):
    assert whole_logits(trained(loss=WHOLE[name]))


def test_returned_logits_exist_once(small_tiles):
    assert whole_logits(trained(loss=lambda z, y: [ops.cross_entropy(z, y), z])) == 1


def test_a_frozen_head_and_a_step_with_no_backward(small_tiles):
    frozen = np.random.default_rng(1).normal(size=(CLASSES, WIDTH)).astype("float32")
    plan = trained(head=lambda x, *_: ops.linear(x, frozen))
    assert (whole_logits(plan), products(plan)) == (0, 2)
    g = model(loss_with(reduction="none"))
    assert_same_bits((step := g.compile())(**batch(0)), g.forward(**batch(0)))
    assert (whole_logits(step.plan), products(step.plan)) == (0, 1)


def test_gradients_accumulate_and_are_clipped_as_without_tiles(monkeypatch):
    results = []
    for tilings in heads.TILINGS, (SMALL,):
        monkeypatch.setattr(heads, "TILINGS", tilings)
        g, other = model(tied=True), model()
        step = g.compile(optim.AdamW(g.parameters(), max_grad_norm=0.1), accumulate=2)
        adding = other.compile(backward=True)
        losses = [it(**batch(seed)) for seed in range(2) for it in (step, adding)]
        results.append([*losses, *weights(g), *grads(other)])
        assert bool(whole_logits(step.plan)) == (tilings != (SMALL,))
    assert_same_bits(*results)


def test_ranks_have_the_bits_of_one_process_without_tiles(monkeypatch):
    def run(comm, calls, accumulate):
        g = model()
        step = g.compile(optim.SGD(g.parameters(), lr=1.0), comm=comm, accumulate=accumulate)
        for seed in calls:
            step(**batch(seed))
        return weights(g), whole_logits(step.plan)

    expected, _ = run(None, [0, 1], 2)
    monkeypatch.setattr(heads, "TILINGS", (SMALL,))
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100)
    for actual, whole in on_ranks(2, lambda comm: run(comm, [comm.rank], 1)):
        assert_same_bits(actual, expected)
        assert not whole


@pytest.mark.parametrize("loss", [ops.cross_entropy, loss_with(weight=CLASS_WEIGHTS)])
def test_a_bad_target_in_a_late_tile_raises_as_before_and_changes_nothing(small_tiles, loss):
    g, bad = model(loss), batch(0)
    bad["y"][-1, [2, -1]] = CLASSES + 4, -3
    step, before = g.compile(optim.SGD(g.parameters(), lr=1.0)), weights(g)
    messages = []
    for call in g.forward, step:
        with pytest.raises(BadIndexError, match=f"target {CLASSES + 4} is out of range") as error:
            call(**bad)
        messages.append(str(error.value).partition("\n")[0])
    assert messages[0] == messages[1] and not whole_logits(step.plan)
    assert_same_bits(weights(g), before)


def test_a_tight_budget_takes_smaller_tiles(monkeypatch):
    monkeypatch.setattr(heads, "TILINGS", (SMALL._replace(rows=25), SMALL))
    g = model(head=without_bias)
    loss = (roomy := g.compile(backward=True))(**batch(0))
    with pytest.raises(BudgetError) as error:
        g.compile(backward=True, memory_budget=1)(**batch(0))
    tight = g.compile(backward=True, memory_budget=error.value.least_bytes)
    assert_same_bits(tight(**batch(0)), loss)
    assert tight.plan.peak_bytes < roomy.plan.peak_bytes - 10 * CLASSES * 4


@pytest.mark.parametrize("rows", [0, 100])
def test_the_gradient_of_a_long_bias_adds_its_rows_in_order(rows):
    b, bias = Builder(), Parameter(np.zeros(2048, "float32"))
    x = np.random.default_rng(0).normal(size=(rows, 2048)).astype("float32")
    g = b.build((b.input("x") * bias).sum())
    g.forward(x)
    g.backward()
    assert_same_bits(bias.grad, sum(x, np.zeros(2048, "float32")))


def test_the_numpy_engine_keeps_its_own_bits(small_tiles):
    assert whole_logits(trained(engine="numpy"))


def test_a_real_vocabulary_plans_a_fraction_of_its_logits():
    b, ids = Builder(), np.full(3000, -1)
    table, bias = (Parameter(np.zeros(shape, "float32")) for shape in ((40_000, 256), 40_000))
    x = b.input("x")
    g = b.build(ops.cross_entropy(ops.linear(ops.embedding(x, table), table, bias), x))
    step = g.compile(optim.SGD(g.parameters(), lr=1.0))
    with pytest.raises(BadIndexError):  # it plans, and spares the arithmetic
        step(ids)
    assert step.plan.peak_bytes < 0.15 * 3000 * 40_000 * 4
    assert len(step.plan.trace.instructions) < 250
