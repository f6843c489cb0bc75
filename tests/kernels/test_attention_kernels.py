"""Fused attention: its values, and that a query's bits do not depend on what lies around it."""

import numpy as np
import pytest
from support import launch
from support.rows import FLOATS, assert_close, assert_same_bits, attention, native, normal

pytestmark = pytest.mark.usefixtures("isa")
BOTH = pytest.mark.parametrize("run", [native(), launch.numpy], ids=["native", "numpy"])


def operands(dtype, batch, queries, keys, heads, dim, vdim):
    """q, k, v and g, as slices of wider arrays."""
    sizes = [(queries, dim), (keys, dim), (keys, vdim), (queries, vdim)]
    return [
        normal(seed, (batch, time, heads * size + 3), dtype)[..., 3:]
        for seed, (time, size) in enumerate(sizes)
    ]


@FLOATS
@pytest.mark.parametrize(
    "sizes",
    [(2, 32, 32, 2, 16, 16), (1, 70, 70, 3, 64, 64), (3, 19, 45, 2, 7, 21), (2, 37, 9, 1, 33, 1),
     (2, 1, 100, 2, 24, 13), (0, 3, 3, 1, 4, 4), (1, 0, 3, 1, 4, 4), (1, 5, 0, 2, 4, 4),
     (1, 5, 3, 2, 0, 4), (1, 5, 3, 2, 4, 0)],
)  # fmt: skip
@pytest.mark.parametrize(
    ("causal", "masked", "p"),
    [
        (False, "", 0.0),
        (True, "", 0.0),
        (False, "keys", 0.3),
        (True, "all", 0.3),
        (False, "all", 0.0),
    ],
)
def test_attention_follows_the_reference_on_any_threads(dtype, sizes, causal, masked, p):
    batch, queries, keys, heads = sizes[:4]
    shape = (batch, 1, 1, keys) if masked == "keys" else (batch, heads, queries, keys)
    mask = np.random.default_rng(9).random(shape) < 0.6 if masked else None
    args = (*operands(dtype, *sizes), heads, causal, mask, p)
    result = attention(native(), *args)
    assert_close(result, attention(launch.numpy, *args))
    assert_same_bits(attention(native(3), *args), result)


@pytest.mark.parametrize("keys", [300, 2800], ids=["packed keys", "tiles too"])
def test_what_does_not_fit_the_buffer_of_a_thread_lies_in_scratch(keys):
    args = (*operands("float32", 1, 20, keys, 3, 72, 56), 3, False)
    result = attention(native(3), *args)
    assert_close(result, attention(launch.numpy, *args))
    assert_same_bits(attention(native(), *args), result)


@FLOATS
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("padding", [(0, 11), (5, 0), (19, 30)])
@pytest.mark.parametrize("fill", [3.0, np.nan, np.inf])
def test_padding_changes_no_bit_whatever_it_holds(dtype, causal, padding, fill):
    plain = operands(dtype, 2, 18, 18, 2, 12, 20)
    padded = [np.pad(x, ((0, 0), padding, (0, 0)), constant_values=fill) for x in plain]
    real = np.pad(np.ones(18, bool), padding)
    result = attention(native(), *padded, 2, causal, real[:, None] & real)
    assert_same_bits([x[:, real] for x in result], attention(native(), *plain, 2, causal))
    assert not any(x[:, ~real].any() for x in result)


@FLOATS
def test_packing_and_batching_change_no_bit(dtype):
    packed = operands(dtype, 3, 61, 61, 2, 16, 16)
    document = np.repeat(np.arange(4), [7, 1, 33, 20])
    result = attention(native(2), *packed, 2, True, document[:, None] == document)
    for inside in document == np.arange(4)[:, None]:
        alone = attention(native(), *(x[2:, inside].copy() for x in packed), 2, True)
        assert_same_bits(alone, [x[2:, inside] for x in result])


@FLOATS
@pytest.mark.parametrize("chunk", [1, 2, 7, 23])
def test_chunks_against_a_key_cache_change_no_bit(dtype, chunk):
    q, k, v, g = operands(dtype, 2, 46, 46, 2, 19, 10)
    mask = np.arange(46) % 5 != 0
    out, dq, _, _ = attention(native(), q, k, v, g, 2, True, mask)
    for start in range(0, 46, chunk):
        now, so_far = np.s_[:, start : start + chunk], np.s_[:, : start + chunk]
        part = attention(native(), q[now], k[so_far], v[so_far], g[now], 2, True, mask[so_far[1]])
        assert_same_bits(part[:2], [out[now], dq[now]])


@BOTH
@pytest.mark.parametrize("queries", [1, 20])
def test_a_nan_reaches_only_the_queries_that_see_its_key(run, queries):
    q, k, v, g = operands("float32", 1, queries, 20, 1, 8, 8)
    mask = np.arange(20) != 9
    clean = attention(run, q, k, v, g, 1, False, mask)
    k[:, 9] = v[:, 9] = np.nan
    assert_close(attention(run, q, k, v, g, 1, False, mask), clean)
    out = attention(run, q, k, v, g, 1, True)[0][0]
    np.testing.assert_array_equal(np.isnan(out).any(axis=1), np.arange(20)[-queries:] >= 9)


@BOTH
def test_a_fully_masked_row_is_zero_and_leaves_the_others(run):
    args = operands("float64", 1, 6, 6, 1, 4, 4)
    sees = np.arange(6) != 2
    masked, plain = attention(run, *args, 1, False, sees[:, None]), attention(run, *args, 1)
    for got, want in zip(masked[:2], plain):
        assert not got[:, 2].any()
        np.testing.assert_array_equal(got[:, sees], want[:, sees])


@FLOATS
@pytest.mark.parametrize("sizes", [(2, 37, 45, 4, 7, 21), (1, 1, 70, 6, 16, 125)])
@pytest.mark.parametrize("group", [1, 2])
def test_a_bias_and_shared_heads_follow_the_reference_on_any_threads(dtype, sizes, group):
    q, k, v, g = operands(dtype, *sizes)
    k, v = (x[..., : x.shape[2] // group] for x in (k, v))
    bias = normal(9, (sizes[3], *sizes[1:3]), dtype)
    bias[bias < -1] = bias[..., :5] = -np.inf
    args = q, k, v, g, sizes[3], True, bias, 0.3, group, 0.2
    result = attention(native(), *args)
    assert_close(result, attention(launch.numpy, *args))
    assert_same_bits(attention(native(3), *args), result)


@FLOATS
@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("chunk", [1, 9])
def test_a_cache_of_fixed_capacity_changes_no_bit_whatever_its_rest_holds(dtype, floats, chunk):
    q, k, v, g = operands(dtype, 1, 72, 72, 2, 8, 8)
    k, v, bias = k[..., :8], v[..., :8], normal(9, (72, 72), dtype)
    out, dq, *_ = attention(native(), q, k, v, g, 2, True, bias if floats else None, group=2)
    for start in range(0, 72, 9):
        now, end = np.s_[:, start : start + chunk], start + chunk
        rest = (0, 0), (70, 150 - end), (0, 0)
        cache = [np.pad(x[:, :end], rest, constant_values=np.nan) for x in (k, v)]
        mask = np.pad(np.tri(chunk, end, start, bool), rest[:2])
        if floats:
            mask = np.where(mask, np.pad(bias[start:end, :end], rest[:2]), -np.inf)
        part = attention(native(), q[now], *cache, g[now], 2, False, mask, group=2)
        assert_same_bits(part[:2], [out[now], dq[now]])


def test_a_later_tile_may_see_earlier_keys():
    args = *operands("float32", 1, 70, 70, 1, 4, 4), 1, False, np.eye(70, dtype=bool)[::-1]
    assert_close(attention(native(), *args), attention(launch.numpy, *args))
