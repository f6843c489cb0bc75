"""Runs the layer kernels by name, making their outputs, on either implementation."""

from functools import partial

import numpy as np
import pytest
from support import launch

FLOATS = pytest.mark.parametrize("dtype", ["float32", "float64"])


def native(threads=1):
    return partial(launch.native, threads=threads)


def normal(seed, shape, dtype):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def poisoned(shape, dtype):
    return np.full(shape, np.nan, dtype)


def assert_close(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        tolerance = 2e-5 if got.dtype == np.float32 else 1e-12
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, want)
        assert got.tobytes() == want.tobytes()


def reduce(run, x, kind, divisor=1.0):
    out = poisoned((x.shape[0], x.shape[2]), x.dtype)
    run("reduce", [out], [x], (kind, divisor))
    return [out]


def softmax(run, x, g, kind):
    y, dx = poisoned(x.shape[:1] if kind == 2 else x.shape, x.dtype), poisoned(x.shape, x.dtype)
    run("softmax", [y], [x], (kind,))
    run("softmax_grad", [dx], [g, x if kind == 2 else y], (kind,))
    return y, dx


def norm(run, x, g, weight, bias, center):
    y, dx = (poisoned(x.shape, x.dtype) for _ in range(2))
    dweight, dbias = (poisoned(x.shape[1], x.dtype) for _ in range(2))
    stats = poisoned((len(x), 2), x.dtype)
    run("norm", [y, stats], [x, weight, bias], (1e-5, center))
    run("norm_grad", [dx, dweight, dbias], [g, x, weight, stats, None], (center,))
    return y, dx, dweight, dbias


def batch_norm(run, x, g):
    mean, variance, dweight, dbias = (poisoned(x.shape[1], x.dtype) for _ in range(4))
    dx, scale = poisoned(x.shape, x.dtype), normal(2, x.shape[1], x.dtype)
    run("batch_stats", [mean, variance], [x], ())
    run("batch_norm_grad", [dx, dweight, dbias], [g, x, mean, (variance + 1) ** -0.5, scale], ())
    return mean, variance, dx, dweight, dbias


def cross_entropy(run, logits, targets, g, reduction):
    loss, dlogits = poisoned(g.shape, g.dtype), poisoned(logits.shape, g.dtype)
    stats, count = poisoned((len(logits), 2), g.dtype), np.array(-1)
    run("cross_entropy", [loss, stats, count], [logits, targets], (-100, reduction))
    run("cross_entropy_grad", [dlogits], [logits, targets, stats, count, g], (-100, reduction))
    return loss, dlogits


def attention(run, q, k, v, g, heads, causal=False, mask=None, p=0.0, group=1, scale=None):
    """Gives out, dq, dk and dv, and after them the gradient of a float mask."""
    out, *grads = (poisoned(x.shape, x.dtype) for x in (g, q, k, v))
    scores = len(q), heads, q.shape[1], k.shape[1]
    stats, bias, dbias = poisoned((*scores[:3], 2), q.dtype), None, None
    if mask is not None and mask.dtype == bool:
        mask = np.broadcast_to(mask, scores)
    elif mask is not None:
        mask, bias = None, np.broadcast_to(mask.astype(q.dtype), scores)
        dbias = poisoned(scores, q.dtype)
    scale = max(q.shape[2] // heads, 1) ** -0.5 if scale is None else scale
    key, params = np.array([7, 3]) if p else None, (heads, heads // group, int(causal), scale, p, 5)
    run("attention", [out, stats], [q, k, v, mask, bias, key], params)
    run("attention_grad", [*grads, dbias], [g, q, k, v, stats, mask, bias, key], params)
    return (out, *grads) if dbias is None else (out, *grads, dbias)
