"""The losses' options against PyTorch, their special values, and their memory."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from support.against_torch import assert_close, ours, theirs
from support.models import builder

from graph import GraphError, Parameter, ops

RNG = np.random.default_rng(0)
LOGITS, IDS = 3 * RNG.normal(size=(5, 4)), np.array([3, 1, 0, 1, 3])
SOFT, WEIGHT = RNG.uniform(size=(5, 4)), np.array([0.5, 2, 0, 1.25])  # rows need not sum to 1


@pytest.fixture
def functional():
    return pytest.importorskip("torch").nn.functional


def against_torch(logits, targets, tolerance=1e-12, weight=None, **options):
    torch = pytest.importorskip("torch")
    ours_weight = None if weight is None else weight.astype(logits.dtype)
    got = ours(partial(ops.cross_entropy, weight=ours_weight, **options), logits, targets)
    weight = None if weight is None else torch.tensor(ours_weight)
    loss = partial(torch.nn.functional.cross_entropy, weight=weight, **options)
    assert_close(got, theirs(loss, logits, targets), tolerance, options)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_every_combination_of_cross_entropys_options(reduction):
    kinds = (IDS, -100), (IDS, 1), (np.where(IDS == 1, -100, IDS), -100), (SOFT, -100)
    for (targets, ignored), weight, smoothing in product(kinds, (None, WEIGHT), (0, 0.2, 1)):
        options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        against_torch(LOGITS, targets, weight=weight, **options)


def test_smoothing_keeps_its_precision_far_from_zero():
    against_torch((LOGITS + 1e5).astype("float32"), IDS, 1e-6, WEIGHT, label_smoothing=0.5)


def test_rows_that_are_summed_in_several_blocks():
    logits = np.random.default_rng(1).normal(size=(11, 2**14))
    against_torch(logits, np.arange(11), 1e-11, reduction="none", label_smoothing=0.1)
    against_torch(logits, np.abs(logits[::-1]) / 2**14, 1e-11, reduction="none")


def test_class_weights_get_their_gradient(functional):
    def by_hand(x, w):
        s = -functional.log_softmax(x, 1) * w
        return (0.8 * s[range(5), IDS].sum() + 0.05 * s.sum()) / w[IDS].sum()

    got = ours(
        lambda x, w: ops.cross_entropy(x, IDS, weight=w, label_smoothing=0.2), LOGITS, WEIGHT
    )
    assert_close(got, theirs(by_hand, LOGITS, WEIGHT))


@pytest.mark.parametrize("loss", [partial(ops.cross_entropy, label_smoothing=0.1), ops.nll_loss])
def test_an_ignored_row_may_hold_nan(loss):
    spoilt, loss = np.where((IDS == 1)[:, None], np.nan, LOGITS), partial(loss, weight=WEIGHT)
    assert_close(*[ours(partial(loss, ignore_index=1), x, IDS) for x in (spoilt, LOGITS)], 0)
    value, grad = ours(loss, spoilt, np.full(5, -100))
    assert value == 0 and not grad.any()


def test_a_class_that_is_masked_out_costs_nothing_without_smoothing():
    against_torch(np.where(np.arange(4) == 2, -np.inf, LOGITS), IDS, weight=WEIGHT)


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"weight": np.ones(2**14, "f")}])
def test_the_options_add_no_tensor_of_the_logits_size(options):
    logits, peaks = np.zeros((32, 2**14), "float32"), []
    for given in ({}, options):
        b = builder()
        g = b.build(ops.cross_entropy(Parameter(logits) * 2, b.input("y"), **given))
        step = g.compile(backward=True)
        step(np.zeros(32, int))
        peaks.append(step.plan.peak_bytes)
    assert peaks[1] <= peaks[0] + logits.nbytes / 4


@pytest.mark.parametrize("log_target", [False, True])
def test_a_probability_of_zero_adds_nothing_to_kl_div(log_target):
    x, targets = np.array([[-np.inf, -1, -2.0]]), np.array([[0, 0, 1.0]])
    given = np.array([[-np.inf, -np.inf, 0]]) if log_target else targets
    got = ours(partial(ops.kl_div, reduction="batchmean", log_target=log_target), x, given)
    seed = -got[1][0, 2]
    assert_close(got, [np.float64(2), -seed * targets, 3 * seed * targets])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("l1_loss", {}),
        ("huber_loss", {"delta": 2}),
        ("smooth_l1_loss", {"beta": 2}),
        ("smooth_l1_loss", {"beta": 0}),
    ],
)
def test_distances_at_their_kinks_and_far_away(name, options, functional):
    x = np.array([0, 2, -2, 1, 1e200, np.inf, -np.inf])
    losses = [partial(getattr(it, name), reduction="none", **options) for it in (ops, functional)]
    assert_close(ours(losses[0], x, np.zeros(7)), theirs(losses[1], x, np.zeros(7)))


def test_huber_loss_is_curved_at_zero():
    def curvature(x):
        return ops.grad(ops.grad(ops.huber_loss(x, 0, "sum"), x), x)

    assert ours(curvature, np.array([0, 0.5, 3]))[0].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.cross_entropy(x, IDS, weight=np.ones(5)), r"weight of shape \(4,\), not"),
        (lambda x: ops.cross_entropy(x, IDS, label_smoothing=1.5), "label_smoothing.*at most 1"),
        (lambda x: ops.cross_entropy(x, SOFT[:, :3]), r"probabilities in the logits' shape"),
        (lambda x: ops.cross_entropy(x, SOFT, 0), "ignore_index=0 needs .* class numbers"),
        (lambda x: ops.cross_entropy(x, IDS - 1, weight=WEIGHT), "target -1 is out of range"),
        (lambda x: ops.cross_entropy(x, IDS + 1, label_smoothing=0.1), "target 4 is out of range"),
        (lambda x: ops.nll_loss(x, IDS - 1), "target -1 is out of range"),
        (lambda x: ops.nll_loss(x, SOFT), "integers, not float64"),
        (lambda x: ops.selected_log_prob(x, SOFT), "integers, not float64"),
        (lambda x: ops.huber_loss(x, SOFT, delta=0), "delta must be above 0"),
        (lambda x: ops.l1_loss(x[:, :1], SOFT[:, 0]), r"losses of shape \(5, 5\)"),
        (lambda x: ops.kl_div(x, SOFT, "average"), "'batchmean', not 'average'"),
    ],
)
def test_bad_arguments(function, message):
    with pytest.raises(GraphError, match=message):
        ours(function, LOGITS)
