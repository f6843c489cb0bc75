"""Attention as its plain composition, in float64."""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from graph.engines.reference import dropout


def _split(x: Array, heads: int) -> Array:
    """(batch, time, heads * dim) -> (batch, heads, time, dim)."""
    batch, time, width = x.shape
    return x.astype(np.float64).reshape(batch, time, heads, width // heads).transpose(0, 2, 1, 3)


def _join(out: Array, x: Array) -> None:
    out[...] = x.transpose(0, 2, 1, 3).reshape(out.shape)


def _seen_product(weights: Array, seen: Array, x: Array) -> Array:
    """weights @ x, without the terms that are not seen: zero times a NaN in x would be NaN."""
    weights = np.where(seen, weights, 0)
    if np.isfinite(x).all():
        return weights @ x
    return np.where(seen[..., None], weights[..., None] * x[:, :, None], 0).sum(axis=-2)


def _weights(
    q: Array, k: Array, mask: Array | None, key: Array | None, causal: bool, p: float, stream: int
) -> tuple[Array, Array, Any]:
    """What each query sees, its probabilities, and dropout's factors."""
    scores = q @ k.mT / np.sqrt(max(q.shape[-1], 1))
    queries, keys = scores.shape[2:]
    seen = np.ones(scores.shape, bool) if mask is None else mask
    if causal:
        seen = seen & np.tri(queries, keys, keys - queries, bool)
    largest = scores.max(axis=-1, keepdims=True, where=seen, initial=-np.inf)
    terms = np.where(seen, np.exp(scores - largest), 0)
    probabilities = np.where(seen, terms / terms.sum(axis=-1, keepdims=True), 0)
    return seen, probabilities, 1 if key is None else dropout.factors(seen.shape, key, p, stream)


def attention(
    out: Array, stats: Array, q: Array, k: Array, v: Array, heads: int, **masking: Any
) -> None:
    q, k, v = (_split(x, heads) for x in (q, k, v))
    seen, probabilities, kept = _weights(q, k, **masking)
    _join(out, _seen_product(probabilities * kept, seen, v))
    stats[...] = 0  # unused, since the gradient starts again from q and k


def attention_grad(
    dq: Array,
    dk: Array,
    dv: Array,
    g: Array,
    q: Array,
    k: Array,
    v: Array,
    stats: Array,
    heads: int,
    **masking: Any,
) -> None:
    g, q, k, v = (_split(x, heads) for x in (g, q, k, v))
    seen, probabilities, kept = _weights(q, k, **masking)
    slopes = np.where(seen, g @ v.mT * kept, 0)
    slopes -= (probabilities * slopes).sum(axis=-1, keepdims=True)
    dscores = probabilities * slopes / np.sqrt(max(q.shape[-1], 1))
    _join(dq, _seen_product(dscores, seen, k))
    _join(dk, _seen_product(dscores.mT, seen.mT, q))
    _join(dv, _seen_product((probabilities * kept).mT, seen.mT, g))


KERNELS = [attention, attention_grad]
