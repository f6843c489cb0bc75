"""check=True finds NaNs and harmful infinities on every path, and then nothing has changed."""

import numpy as np
import pytest
from gpt import GPT, Config
from support.models import Cube, assert_clean, assert_same_bits, tokens, weights

from graph import Builder, GraphError, Parameter, checkpoint, nn, ops, optim, scan

ONES = np.ones(3, "float32")
KEEP = np.array([True, False, True])
WAYS = "uncompiled", "parallel", "backward", "optimizer", "accumulate", "budget", "numpy"


def call_of(build, way):
    """Beside what `build(b, x, w)` gives, the graph has a counter, a cache and a mask."""
    b = Builder(engine="numpy" if way == "numpy" else "native", check=True)
    w, x = Parameter(ONES, name="w"), b.input("x")
    count, cache = [Parameter(0 * ONES, requires_grad=False) for _ in range(2)]
    written = ops.update_slice(cache, [5.0], 1)
    outputs = build(b, x, w)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    g = b.build(*outputs, ops.dropout(written, 0.5), updates={count: count + 1, cache: written})
    if way in ("uncompiled", "parallel"):
        return g, lambda x: (g.forward(x, parallel=way == "parallel"), g.backward())[0]
    if way in ("forward", "backward"):
        return g, g.compile(backward=way == "backward")
    options = {"accumulate": {"accumulate": 2}, "budget": {"memory_budget": "1MiB"}}.get(way, {})
    return g, g.compile(optim.SGD([w], lr=0.1, max_grad_norm=1.0), **options)


def assert_refused(build, way, x, pattern, in_forward=True):
    g, call = call_of(build, way)
    before = [*weights(g), g.rng.read()]
    with pytest.raises(GraphError, match=pattern):
        call(x)
    if in_forward or way not in ("uncompiled", "parallel"):
        assert_same_bits([*weights(g), g.rng.read()], before)
    assert g.parameters()[0].grad is None
    assert_clean(g.arena)


@pytest.mark.parametrize("way", [*WAYS, "forward"])
def test_an_infinite_loss_and_a_nan_input(way):
    def build(b, x, w):
        return (ops.exp(x * w) + 1).sum()

    assert_refused(build, way, 100 * ONES, r"^exp#\d: its output holds inf in 3 .* the loss\.$")
    assert_refused(build, way, np.nan * ONES, r"^multiply#\d: .* NaN .* came in with input 'x'")
    assert_refused(build, way, np.inf * ONES, r"^multiply#\d: .* input 'x' holds inf .* the loss")


@pytest.mark.parametrize("way", WAYS)
def test_gradients(way):
    pattern = r"^the backward of sqrt#\d: the gradient for .* inf .* gradient of parameter 'w'"
    assert_refused(lambda b, x, w: ops.sqrt(w - x).sum(), way, ONES, pattern, False)
    pattern = r"^the backward of multiply#\d: .* NaN .* In the backward of sqrt#\d"
    assert_refused(lambda b, x, w: ops.sqrt(w * x).sum(), way, 0 * ONES, pattern, False)
    pattern = "gradient of parameter 'w' holds inf .* their sum overflows"
    large = np.array([2e38, -2e38, 0], "float32")
    assert_refused(lambda b, x, w: (w * x).sum() + (w * x).sum(), way, large, pattern, False)


def in_a_scan(x):
    return scan(lambda total, x: (total + ops.exp(x), ()), 0.0, x)[0]


@pytest.mark.parametrize("way", ["uncompiled", "optimizer"])
@pytest.mark.parametrize(
    ("build", "pattern"),
    [
        (lambda b, x, w: checkpoint(ops.exp, x * w).sum(), r"^exp#\d: .* inf"),
        (lambda b, x, w: in_a_scan(x * w), r"^scan#\d: .* inf"),
        (lambda b, x, w: in_a_scan(ops.sqrt(w - x)), r"^sqrt#\d: .* NaN"),
        (lambda b, x, w: scan(lambda c, x: (ops.log(c - x), ()), w, x)[0].sum(), r"log#\d: .* NaN"),
        (lambda b, x, w: b.add(Cube(), x * w * 1e15).sum(), r"^Cube#\d: .* inf"),
        (lambda b, x, w: ops.log(0 * x * w).sum(), r"^log#\d: its output holds -inf .* the loss"),
        (lambda b, x, w: (w.sum(), -ops.exp(x)), r"^exp#\d: .* reaches output 1"),
        (lambda b, x, w: ops.exp(ops.where(KEEP, x * w, -np.inf)).sum(), r"^exp#\d: .* inf in 2"),
        (
            lambda b, x, w: nn.BatchNorm1d(1)((x * w * [1e18, 0.0, 0.0]).reshape(3, 1)).sum(),
            r"batch_norm#\d: what it would write to lasting state holds inf",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_wherever_it_arises(way, build, pattern):
    assert_refused(build, way, 100 * ONES, pattern)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("update", "x", "pattern"),
    [
        (lambda state, x: x, np.nan, "the update of 'state' holds NaN .* input 'x'"),
        (lambda state, x: ops.update_slice(state, x, 0), np.nan, "update_slice#0: .* input 'x'"),
        (lambda state, x: ops.exp(x), 100, "^exp#0: .* reaches the update of 'state'"),
        (lambda state, x: ops.update_slice(state, ops.exp(x), 0), 100, "exp#0: .* lasting state"),
    ],
)
def test_updates(compiled, update, x, pattern):
    b, state = Builder(check=True), Parameter(ONES, "state", requires_grad=False)
    g = b.build(updates={state: update(state, b.input("x"))})
    call = g.compile() if compiled else g.forward
    with pytest.raises(GraphError, match=pattern):
        call(x * ONES)
    assert_same_bits(state.data, ONES)
    call(-np.inf * ONES)
    assert state.data.max() <= 0


@pytest.mark.parametrize("way", ["uncompiled", "optimizer"])
@pytest.mark.parametrize(
    "masked",
    [
        lambda x, w: ops.where(KEEP, w, -np.inf),
        lambda x, w: w + x,
        lambda x, w: w + ops.log(KEEP * ONES),
        lambda x, w: w - ops.where(KEEP, 0.0, ops.full((3,), np.inf)),
    ],
)
def test_masks_and_harmless_overflows_are_legal(way, masked):
    def build(b, x, w):
        scores = masked(x, w)
        sigmoid = 1 / (1 + ops.exp(ops.stop_gradient(w) * 100))
        return (ops.softmax(scores) + sigmoid)[0], scores, x

    loss, scores, *_ = call_of(build, way)[1](np.where(KEEP, 0, -np.inf))
    assert (loss, scores.tolist()) == (0.5, [1, -np.inf, 1])


def test_a_parameter_that_a_node_writes_inside_a_compiled_step():
    class Writes(Cube):
        def forward(self, x):
            w.data[0] = 9
            return super().forward(x)

    b, w = Builder(check=True), Parameter(ONES)
    step = b.build(b.add(Writes(), w * w).sum()).compile(backward=True)
    with pytest.raises(GraphError, match=r"backward of multiply#0: .* was changed"):
        step()


def test_a_checked_step_has_the_same_bits():
    def trained(check):
        b = Builder(check=check)
        config = Config(19, context=12, width=8, layers=1, heads=2, dropout=0.1, checkpoint=True)
        g = b.build(ops.cross_entropy(GPT(config)(b.input("x")), b.input("y")))
        step = g.compile(optim.AdamW(g.parameters()))
        step.profile(**tokens(0), repeat=1)
        return [step(**tokens(0)), step(**tokens(1)), *weights(g)]

    assert_same_bits(trained(True), trained(False))


@pytest.mark.parametrize("way", ["uncompiled", "optimizer"])
@pytest.mark.parametrize(
    ("x", "pattern"),
    [
        (3.4e38, r"^astype#\d: its output holds inf in 3 .* the loss\.$"),  # finite in float32
        (-1, r"^log#\d: its output holds NaN in 3 .* first node .* bfloat16"),
        (np.nan, r"holds NaN .* came in with input 'x'"),
    ],
)
def test_bfloat16(way, x, pattern):
    assert_refused(
        lambda b, x, w: ops.log((x * w).astype("bfloat16")).sum(), way, x * ONES, pattern
    )
