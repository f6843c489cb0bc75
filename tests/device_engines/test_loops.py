"""Scans and recurrent layers on a device."""

import numpy as np
import pytest
from support.models import Cube, assert_clean, assert_same_bits, builder
from support.optimizers import everything
from support.ways import step_of

from graph import BudgetError, Parameter, checkpoint, nn, ops, optim, scan
from graph.compile import ir

X = np.random.default_rng(0).normal(size=(7, 2, 3)).astype("float32")
every_way = pytest.mark.parametrize("way", ["replayed", "compiled"])


def recurrent(b, x, w):
    h, ys = scan(lambda h, x: (ops.tanh(h @ w + x),) * 2, x[0], x, reverse=True)
    return h.sum() + (ys * ys).sum()


def in_a_checkpoint(b, x, w):
    return checkpoint(lambda x, w: recurrent(b, x, w), x, w)


def nested(b, x, w):
    """The body needs scratch, checks indices and draws random numbers."""

    def body(h, xs):
        rows = ops.dropout(xs[0], 0.25) + ops.embedding(xs[1], w)
        return scan(lambda c, row: (ops.tanh(c @ w + row), None), h, ops.sort(rows, 0))[0], None

    return scan(body, w[0], (x, ops.arange(x.shape[0]) % 3))[0].sum()


def with_a_custom_node(b, x, w):
    return scan(lambda h, x: (ops.tanh(b.add(Cube(), h @ w) + x), None), x[0], x)[0].sum()


def differentiated(b, x, w):
    return (ops.grad(recurrent(b, x, w), w) ** 2).sum()


def trainer(model, engine, dtype="float32"):
    b, w = builder(engine), Parameter((X[0].T @ X[1]).astype(dtype))
    return b.build(model(b, b.input("x", dtype), w)), optim.SGD([w], 0.01)


@every_way
@pytest.mark.parametrize(
    "model", [recurrent, in_a_checkpoint, nested, with_a_custom_node, differentiated]
)
def test_a_scan_trains_at_any_length(assert_follows_cpu, model, way):
    def run(engine):
        g, opt = trainer(model, engine)
        step = step_of(g, opt, way)
        losses = [step(X[:length]) for length in (5, 5, 5, 1)]
        assert_clean(g.arena)
        return losses, everything(opt)

    assert_follows_cpu(run)


def test_a_scan_in_bfloat16(assert_follows_cpu):
    def run(engine):
        g, opt = trainer(recurrent, engine, "bfloat16")
        return g.compile(opt)(X), opt.params[0].state.read()

    assert_follows_cpu(run)


def test_a_budget_and_a_loop_too_long_to_unroll_change_no_bit(engine, monkeypatch):
    def trained(budget=None):
        g, opt = trainer(recurrent, engine)
        step = g.compile(opt, memory_budget=budget)
        return [step(np.tile(X, (3, 1, 1))), *everything(opt)], step.plan.peak_bytes

    expected, peak = trained()
    with pytest.raises(BudgetError) as refused:
        trained(1)
    found, lean_peak = trained(refused.value.least_bytes)
    assert lean_peak <= refused.value.least_bytes < peak
    assert_same_bits(found, expected)
    monkeypatch.setattr(ir, "MAX_UNROLLED", 20)
    assert_same_bits(trained()[0], expected)


@every_way
def test_a_bad_index_in_a_body_changes_nothing(engine, way):
    b, table = builder(engine), Parameter(np.ones((4, 2), "float32"))
    last, _ = scan(lambda c, i: (c * ops.embedding(i, table), None), table[0], b.input("ids"))
    g = b.build(last.sum())
    step = step_of(g, optim.SGD([table], lr=1.0), way)
    for _ in range(3):
        with pytest.raises(IndexError, match=r"^scan#\d: (embedding#0: )?id 4 is out of range"):
            step(np.array([0, 1, 4, 3]))
        assert_clean(g.arena)
    assert (table.state.read() == 1).all()


def test_a_profile_has_a_row_for_each_loop(engine):
    g, opt = trainer(recurrent, engine)
    rows = g.compile(opt).profile(X, repeat=1).rows
    loops = [(row.phase, row.detail[:7]) for row in rows if row.kernel == "loop"]
    assert loops == [("forward", "7 times"), ("backward", "7 times")]


@pytest.mark.parametrize(
    ("kind", "way", "options"),
    [
        (nn.LSTM, "compiled", {"bidirectional": True}),
        (nn.GRU, "replayed", {}),
        (nn.LSTM, "compiled", {"proj_size": 2}),
    ],
)
def test_a_recurrent_layer_trains_on_sequences_of_several_lengths(
    assert_follows_cpu, kind, way, options
):
    def run(engine):
        b, layer = builder(engine), kind(3, 5, rng=np.random.default_rng(0), **options)
        y, _ = layer(b.input("x"), lengths=b.input("lengths"))
        g, opt = b.build((y * y).sum()), optim.SGD(layer.parameters(), 0.1)
        step = step_of(g, opt, way)
        return [step(X[:4], np.array([4, 2])) for _ in range(3)], everything(opt)

    assert_follows_cpu(run)
