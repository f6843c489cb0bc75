"""Attention as its plain composition, in float64."""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from graph.engines.numpy.kernels import dropout


def _split(x: Array, heads: int, group: int = 1) -> Array:
    """(batch, time, heads * dim) -> (batch, heads * group, time, dim), each head `group` times."""
    batch, time, width = x.shape
    x = x.astype(np.float64).reshape(batch, time, heads, width // heads)
    return x.transpose(0, 2, 1, 3).repeat(group, 1)


def _join(out: Array, x: Array, group: int = 1) -> None:
    """Undoes `_split` into `out`, and sums each run of `group` heads."""
    x = x.reshape(len(x), x.shape[1] // group, group, *x.shape[2:]).sum(2)
    out[...] = x.transpose(0, 2, 1, 3).reshape(out.shape)


def _seen_product(weights: Array, seen: Array, x: Array) -> Array:
    """weights @ x, without the terms that are not seen: zero times a NaN in x would be NaN."""
    weights = np.where(seen, weights, 0)
    if np.isfinite(x).all():
        return weights @ x
    return np.where(seen[..., None], weights[..., None] * x[:, :, None], 0).sum(axis=-2)


def _weights(
    q: Array,
    k: Array,
    mask: Array | None,
    bias: Array | None,
    key: Array | None,
    causal: bool,
    scale: float,
    p: float,
    stream: int,
) -> tuple[Array, Array, Any]:
    """What each query sees, its probabilities, and dropout's factors."""
    scores = q @ k.mT * scale
    queries, keys = scores.shape[2:]
    seen = np.ones(scores.shape, bool) if mask is None else mask
    if bias is not None:
        scores, seen = scores + bias, seen & (bias != -np.inf)
    if causal:
        seen = seen & np.tri(queries, keys, keys - queries, bool)
    largest = scores.max(axis=-1, keepdims=True, where=seen, initial=-np.inf)
    terms = np.where(seen, np.exp(scores - largest), 0)
    probabilities = np.where(seen, terms / terms.sum(axis=-1, keepdims=True), 0)
    return seen, probabilities, 1 if key is None else dropout.factors(seen.shape, key, p, stream)


def attention(
    out: Array,
    stats: Array,
    q: Array,
    k: Array,
    v: Array,
    heads: int,
    kv_heads: int,
    **masking: Any,
) -> None:
    q, k, v = _split(q, heads), *(_split(x, kv_heads, heads // kv_heads) for x in (k, v))
    seen, probabilities, kept = _weights(q, k, **masking)
    _join(out, _seen_product(probabilities * kept, seen, v))
    stats[...] = 0  # unused, since the gradient starts again from q and k


def attention_grad(
    dq: Array,
    dk: Array,
    dv: Array,
    dbias: Array | None,
    g: Array,
    q: Array,
    k: Array,
    v: Array,
    stats: Array,
    heads: int,
    kv_heads: int,
    scale: float,
    **masking: Any,
) -> None:
    group = heads // kv_heads
    g, q = _split(g, heads), _split(q, heads)
    k, v = _split(k, kv_heads, group), _split(v, kv_heads, group)
    seen, probabilities, kept = _weights(q, k, scale=scale, **masking)
    slopes = np.where(seen, g @ v.mT * kept, 0)
    slopes -= (probabilities * slopes).sum(axis=-1, keepdims=True)
    dscores = np.where(seen, probabilities * slopes, 0)
    if dbias is not None:
        dbias[...] = dscores
    _join(dq, _seen_product(dscores * scale, seen, k))
    _join(dk, _seen_product(dscores.mT * scale, seen.mT, q), group)
    _join(dv, _seen_product((probabilities * kept).mT, seen.mT, g), group)


KERNELS = [attention, attention_grad]
