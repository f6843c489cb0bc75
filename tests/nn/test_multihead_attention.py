"""MultiheadAttention against PyTorch's, and where it does more."""

import numpy as np
import pytest
from support.models import assert_same_bits, builder
from support.torch_modules import assert_alike

from graph import GraphError, nn, ops

BATCH, QUERIES, KEYS, WIDTH, HEADS = 3, 4, 5, 6, 2
PADDING = np.arange(KEYS) >= np.array([[5], [2], [4]])
LATER = np.triu(np.ones((QUERIES, KEYS), bool), 1)
BY_HEAD = np.random.default_rng(0).random((BATCH * HEADS, QUERIES, KEYS)) < [0, 0.5, 0.5, 0.5, 0.5]
CROSS = (QUERIES, BATCH, WIDTH), (KEYS, BATCH, WIDTH), (KEYS, BATCH, WIDTH)
X = np.random.default_rng(1).standard_normal((BATCH, KEYS, WIDTH), "float32")


def layer(**options):
    return lambda nn: nn.MultiheadAttention(WIDTH, HEADS, **options)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(BATCH, KEYS, WIDTH), (KEYS, WIDTH)])
def test_self_attention(batch_first, shape):
    assert_alike(layer(batch_first=batch_first), shape, call=lambda m, x: m(x, x, x))


def test_other_widths_and_no_bias():
    shapes = (BATCH, QUERIES, WIDTH), (BATCH, KEYS, 3), (BATCH, KEYS, 7)
    assert_alike(layer(kdim=3, vdim=7, batch_first=True), *shapes)
    assert_alike(layer(bias=False), *CROSS, call=lambda m, *qkv: m(*qkv, need_weights=False))


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("extra_keys", [False, True])
@pytest.mark.parametrize(
    "masks",
    [
        {"key_padding_mask": PADDING},
        {"key_padding_mask": (BATCH, KEYS)},
        {"attn_mask": LATER},
        {"attn_mask": np.where(LATER, -np.inf, 0).astype("float32")},
        {"attn_mask": BY_HEAD, "key_padding_mask": PADDING},
        {"attn_mask": BY_HEAD.shape, "key_padding_mask": PADDING},
        {"attn_mask": LATER.shape, "key_padding_mask": PADDING.shape},
    ],
)
def test_masks(masks, extra_keys):
    def call(m, q, k, v, *given):
        return m(q, k, v, average_attn_weights=False, **dict(zip(masks, given)))

    make = layer(add_bias_kv=extra_keys, add_zero_attn=extra_keys)
    assert_alike(make, *CROSS, *masks.values(), call=call)


def test_masks_without_a_batch():
    def call(m, q, k, padding, pairs):
        return m(q, k, k, padding, attn_mask=pairs)

    assert_alike(layer(), (QUERIES, WIDTH), (KEYS, WIDTH), PADDING[1], BY_HEAD[:HEADS], call=call)


@pytest.mark.parametrize("add_zero_attn", [False, True])
@pytest.mark.parametrize("queries", [None, QUERIES])
def test_is_causal_needs_no_mask(queries, add_zero_attn):
    later = np.triu(np.ones((queries or KEYS, KEYS), bool), 1)
    m, b = layer(batch_first=True, add_zero_attn=add_zero_attn)(nn), builder()
    x = b.input("x")
    q = x[:, :queries] if queries else x
    ways = {"attn_mask": later}, {"is_causal": True}, {"attn_mask": later, "is_causal": True}
    results = [b.build(m(q, x, x, PADDING, **way)).forward(X) for way in ways]
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


def test_the_weights_are_those_that_dropout_left():
    m, b = layer(dropout=0.5, batch_first=True, bias=False)(nn), builder()
    m.in_proj_weight.data[2 * WIDTH :] = m.out_proj.weight.data = np.eye(WIDTH)
    x = b.input("x")
    g = b.build(m(x, x, x, average_attn_weights=False))
    heads = X.reshape(BATCH, KEYS, HEADS, -1)
    for training in (True, False):
        m.train(training)
        y, weights = g.forward(X)
        assert (weights == 0).any() == training
        mixed = np.einsum("bhqk,bkhd->bqhd", weights, heads)
        np.testing.assert_allclose(y, mixed.reshape(X.shape), 1e-5, 1e-6)


def test_a_query_that_sees_no_key_has_no_weights():
    m, b = layer(batch_first=True)(nn), builder()
    x = b.input("x", requires_grad=True)
    y, weights = m(x, x, x, PADDING | [[False], [True], [False]])
    g = b.build((y * y).sum() + (weights * weights).sum(), y, weights)
    _, y, weights = g.forward(X)
    assert not y[1].any() and not weights[1].any() and weights[0].all()
    assert np.isfinite(g.backward()["x"]).all()


def test_it_has_gradients_as_values():
    m, b = layer(batch_first=True)(nn), builder()
    x = b.input("x", requires_grad=True)
    loss = sum((y * y).sum() for y in m(x, x, x, PADDING))
    g = b.build(loss, ops.grad(loss, x))
    np.testing.assert_allclose(g.forward(X)[1], g.backward()["x"], 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, x: m(x, x, x, PADDING.T), r"key_padding_mask must have shape \(3, 5\), not"),
        (lambda m, x: m(x, x, x, attn_mask=LATER), r"attn_mask must have shape \(5, 5\) or"),
        (lambda m, x: m(x, x, x, PADDING.astype(int)), "key_padding_mask must be bool"),
        (lambda m, x: m(x[0], x, x), "must all have three axes"),
        (lambda m, x: m(x, x, x, None, LATER), "need_weights must be True or False"),
        (lambda m, x: nn.MultiheadAttention(6, 4), "num_heads=4 does not divide embed_dim=6"),
    ],
)
def test_bad_use_is_named(call, cause):
    b = builder()
    with pytest.raises(GraphError, match=cause):
        b.build(call(layer(batch_first=True)(nn), b.input("x"))).forward(X)
