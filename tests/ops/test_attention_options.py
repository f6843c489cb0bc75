"""Attention's scale, its shared heads of k and v, and its float mask."""

import numpy as np
import pytest
from support.models import builder
from support.primitives import PrimitiveEngine

from graph import GraphError, Parameter, ops

ENGINES = pytest.mark.parametrize("engine", ["native", "numpy", PrimitiveEngine])


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


@ENGINES
@pytest.mark.parametrize("queries", [1, 9])
def test_minus_infinity_hides_a_key_as_false_does(engine, queries):
    q, kv = normal(0, 1, queries, 8), normal(1, 1, 7, 4)
    seen = normal(2, queries, 7) > -0.5
    seen[:, 3] = seen[2:3] = False
    kv[:, 3] = np.nan
    results = []
    for mask in (seen, np.where(seen, 0, -np.inf)):
        b = builder(engine)
        x, y = b.input("q", requires_grad=True), b.input("kv", requires_grad=True)
        g = b.build(ops.attention(x, y, y, 4, mask=mask))
        results.append([g.forward(q=q, kv=kv), *g.backward(q).values()])
    for by_bools, by_floats in zip(*results, strict=True):
        np.testing.assert_allclose(by_floats, by_bools, 0, 0, equal_nan=False)


@pytest.mark.parametrize("shape", [(), (5, 1), (5,), (2, 1, 5)])
def test_a_float64_mask_of_any_shape_leaves_float32_alone_and_gets_its_gradient(shape):
    x = normal(0, 3, 5, 4).astype("float32")
    results = []
    for spread in (False, True):
        bias = Parameter(normal(1, *shape))
        mask = ops.broadcast_to(bias, (3, 2, 5, 5)).astype("float32") * 1 if spread else bias
        g = builder().build(ops.attention(x, x, x, 2, mask=mask))
        out = g.forward()
        g.backward(x)
        assert (out.dtype, bias.grad.dtype, bias.grad.shape) == ("float32", "float64", shape)
        results.append((out, bias.grad))
    for got, want in zip(*results):
        np.testing.assert_allclose(got, want, 1e-6, 1e-6)


@pytest.mark.parametrize("scale", [0, -2.0, "symbolic"])
def test_the_scale_multiplies_the_scores(scale):
    b = builder()
    x = b.input("x")
    scale = 1 / x.shape[2] if scale == "symbolic" else scale
    g = b.build(
        ops.attention(x, x, x, 1, scale=scale)[0], ops.softmax(scale * x[0] @ x[0].T) @ x[0]
    )
    for width in (3, 5):
        np.testing.assert_allclose(*g.forward(normal(0, 1, 6, width)), 1e-12)


def test_decoding_copies_no_cache_and_repeats_no_head():
    b = builder()
    q, k, v, length = (b.input(name) for name in ("q", "k", "v", "length"))
    step = b.build(ops.attention(q, k, v, 4, mask=ops.arange(k.shape[1]) < length)).compile()
    inputs = {"q": normal(0, 1, 1, 16), "k": normal(1, 1, 200, 8), "v": normal(2, 1, 200, 8)}
    rows = step.profile(**inputs, length=3).rows
    assert [row.kernel for row in rows if "200x" in row.detail] == ["attention"]


@pytest.mark.parametrize(
    ("widths", "options", "words"),
    [
        ((8, 3, 4), {}, "k's width must be 2, that of a head of q, times a divisor of the 4 heads"),
        ((8, 6, 6), {}, "k's width must be 2"),
        ((8, 4, 3), {}, "positive multiples of 2 heads"),
        ((8, 4, 4), {"kv_heads": 4}, "kv_heads is 4, and k has 2"),
        ((8, 6, 6), {"kv_heads": 3}, "kv_heads must divide the 4 heads"),
        ((8, 8, 8), {"scale": np.nan}, "scale must be finite"),
        ((8, 8, 8), {"scale": Parameter(1.0)}, "scale must be a number"),
        ((8, 8, 8), {"mask": np.zeros((2, 3))}, r"shape \(2, 3\) does not broadcast"),
    ],
)
def test_bad_options_name_their_cause(widths, options, words):
    with pytest.raises(GraphError, match=words):
        qkv = [np.ones((1, 3, width)) for width in widths]
        builder().build(ops.attention(*qkv, 4, **options)).forward()
