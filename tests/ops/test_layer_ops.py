"""Reductions and layers, through a graph with poison on."""

import numpy as np
import pytest
from support.primitives import PrimitiveEngine

from arena import Arena
from graph import Builder, GraphError, checkpoint, ops

ENGINES = pytest.mark.parametrize("engine", ["native", "numpy", PrimitiveEngine])


def build(function, arrays, engine="native", seed=0):
    b = Builder(Arena(poison=True), engine, seed)
    inputs = [b.input(f"x{i}", requires_grad=a.dtype.kind == "f") for i, a in enumerate(arrays)]
    return b.build(function(*inputs))


def run(function, *arrays, engine="native"):
    """The output, then the float inputs' gradients for a fixed upstream gradient."""
    arrays = [np.asarray(a) for a in arrays]
    g = build(function, arrays, engine)
    out = g.forward(*arrays)
    g.arena.reset(retain=True)
    grads = g.backward(np.ones_like(out))
    assert g.arena.stats().pinned_bytes == 0
    return out, *grads.values()


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@ENGINES
def test_ties_share_the_gradient(engine):
    x = [[1.0, 3.0, 3.0, 1.0, 1.0, 1.0]]
    assert run(ops.max, x, engine=engine)[1].tolist() == [[0, 0.5, 0.5, 0, 0, 0]]
    assert run(ops.min, x, engine=engine)[1].tolist() == [[0.25, 0, 0, 0.25, 0.25, 0.25]]


@ENGINES
def test_integer_reductions_are_exact(engine):
    x = np.array([2**62 + 1, -3, 2**61 + 1])
    results = build(lambda x: x.sum() - x.max() - x.min(), [x], engine).forward(x)
    assert results.dtype == np.int64
    assert results == 2**61 + 1


@ENGINES
def test_reductions_of_nothing(engine):
    assert run(ops.sum, ones(0), engine=engine)[0] == 0
    assert np.isnan(run(ops.mean, ones(0), engine=engine)[0])
    assert run(ops.logsumexp, ones(0), engine=engine)[0] == -np.inf
    assert np.isnan(run(lambda x: ops.var(x, ddof=1), ones(1), engine=engine)[0])


def test_selected_log_prob_has_the_bits_of_its_neighbours():
    rng = np.random.default_rng(0)
    logits, ids = rng.standard_normal((9, 301), "float32"), rng.integers(301, size=9)
    selected = run(ops.selected_log_prob, logits, ids)
    losses = run(lambda x, y: ops.cross_entropy(x, y, reduction="none"), logits, ids)
    for got, loss in zip(selected, losses):
        np.testing.assert_array_equal(got, -loss)
    np.testing.assert_array_equal(selected[0], run(ops.log_softmax, logits)[0][range(9), ids])


@ENGINES
def test_dropout_in_a_checkpoint_redraws_its_mask(engine):
    def drop(x):
        return ops.dropout(x, 0.5)

    x = ones(200)
    plain, saved = (build(f, [x], engine) for f in (drop, lambda x: checkpoint(drop, x)))
    draws = set()
    for _ in range(3):
        y = saved.forward(x)
        assert set(y) == {0, 2}
        np.testing.assert_array_equal(saved.backward(x)["x0"], y)
        np.testing.assert_array_equal(plain.forward(x), y)
        draws.add(y.tobytes())
    assert len(draws) == 3


@pytest.mark.parametrize(
    "function",
    [lambda x, p: ops.dropout(x, p), lambda x, p: ops.attention(x, x, x, 2, dropout_p=p)],
)
def test_dropout_follows_the_seed_and_the_mode(function):
    x = np.random.default_rng(0).normal(size=(2, 9, 4))
    first, again, other = (build(lambda x: function(x, 0.4), [x], seed=s) for s in (1, 1, 2))
    y = first.forward(x)
    np.testing.assert_array_equal(again.forward(x), y)
    assert (other.forward(x) != y).any()
    first.training = False
    undropped = run(lambda x: function(x, 0), x)
    np.testing.assert_array_equal(first.forward(x), undropped[0])
    np.testing.assert_array_equal(first.backward(np.ones_like(y))["x0"], undropped[1])


def test_attention_matches_its_plain_composition():
    def composed(q, k, v):
        return ops.softmax(q @ ops.swapaxes(k, 1, 2) / 4) @ v

    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 21, 16))
    fused = run(lambda q, k, v: ops.attention(q, k, v, 1), q, k, v)
    for got, want in zip(fused, run(composed, q, k, v), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)


LAYERS = {
    "sum": lambda x: x.sum(axis=(0, 2)),
    "mean": lambda x: x.mean(axis=1),
    "max": lambda x: x.max(axis=2),
    "var": lambda x: ops.var(x, axis=0),
    "softmax": lambda x: ops.softmax(x, axis=1) * x,
    "logsumexp": lambda x: ops.logsumexp(x, axis=(0, 1)),
    "layer_norm": lambda x: ops.layer_norm(x, x[0, 0], x[1, 1]),
    "cross_entropy": lambda x: ops.cross_entropy(x, ops.broadcast_to([1], (5, 9)), -1, "none"),
    "embedding": lambda x: ops.embedding(ops.arange(8)[::2], x[0]),
    "dropout": ops.dropout,
    "attention": lambda x: ops.attention(x, x, x, 2, mask=(x > -1)[:, None, :, :9]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_strided_operand_gives_the_contiguous_bits(name):
    x = np.random.default_rng(0).standard_normal((5, 9, 22), "float32")
    layer = LAYERS[name]
    out, dx = run(layer, x)
    for undo, there in [(ops.transpose, np.transpose), (lambda x: x[..., ::-1],) * 2]:
        got = run(lambda x, undo=undo: layer(undo(x)), there(x).copy())
        np.testing.assert_array_equal(got[0], out)
        np.testing.assert_array_equal(there(got[1]), dx)


X, IDS = ones(2, 3, 4), ones(2, 3, dtype="int64")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ops.sum(x, axis=3), "sum.*axis 3 is out of range"),
        (lambda x: ops.mean(x, axis=(0, -3)), "mean.*twice"),
        (lambda x: ops.sum(x, axis=0.5), "whole number"),
        (lambda x: ops.max(x[:0]), "max.*no values"),
        (lambda x: ops.var(x, ddof=-1), "var: ddof"),
        (lambda x: ops.softmax(x.sum()), r"softmax.*shape \(\)"),
        (lambda x: ops.log_softmax(x, axis=None), "log_softmax.*whole number"),
        (lambda x: ops.layer_norm(x, ones(3)), r"layer_norm.*weight must have shape \(4,\)"),
        (lambda x: ops.layer_norm(x, None, ones(1, 4)), "layer_norm.*bias"),
        (lambda x: ops.layer_norm(x, eps=float("nan")), "layer_norm: eps"),
        (lambda x: ops.rms_norm(x.sum()), "rms_norm.*last axis"),
        (lambda x: ops.rms_norm(x, eps="small"), "rms_norm: eps"),
        (lambda x: ops.cross_entropy(x, ones(2, 3)), "cross_entropy.*integers"),
        (lambda x: ops.cross_entropy(x, IDS[0]), r"targets of shape \(2, 3\), not \(3,\)"),
        (lambda x: ops.cross_entropy(x.sum(), 0), "cross_entropy.*last axis"),
        (lambda x: ops.cross_entropy(x[..., :0], IDS), "cross_entropy.*1.*0"),
        (lambda x: ops.cross_entropy(x, IDS, reduction="avg"), "reduction.*'avg'"),
        (lambda x: ops.cross_entropy(x, IDS, 2**63), "ignore_index.*int64"),
        (lambda x: ops.selected_log_prob(x, -100 * IDS), "selected_log_prob.*-100"),
        (lambda x: ops.embedding(x[0], IDS), "embedding.*ids come first"),
        (lambda x: ops.embedding(IDS, x), r"embedding.*\(rows, width\)"),
        (lambda x: ops.dropout(x, 1.5), "dropout: p"),
        (lambda x: ops.attention(x, x, x, 0), "heads must be at least 1"),
        (lambda x: ops.attention(x, x, x, 3), "multiples of 3"),
        (lambda x: ops.attention(x, x, x[..., :0], 1), "positive multiples"),
        (lambda x: ops.attention(x[0], x, x, 1), r"\(batch, time, heads \* dim\)"),
        (lambda x: ops.attention(x, x[:1], x[:1], 1), "same batch"),
        (lambda x: ops.attention(x, x, x[:, :2], 1), "same batch and time"),
        (lambda x: ops.attention(x, x, x, 1, mask=np.ones((3, 3), int)), "mask must be bool"),
        (lambda x: ops.attention(x, x, x, 1, mask=IDS > 0), "does not broadcast"),
        (lambda x: ops.attention(x, x, x, 1, dropout_p=-0.1), "dropout_p"),
    ],
)
def test_bad_arguments_name_the_cause(call, words):
    with pytest.raises(GraphError, match=words):
        run(call, X)
