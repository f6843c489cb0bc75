"""Attention as its plain composition, in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graph.engines.reference import dropout

Arrays = Sequence[Any]  # NumPy arrays, and None for an operand that was left out


def _split(x: np.ndarray, heads: int) -> np.ndarray:
    """(batch, time, heads * dim) -> (batch, heads, time, dim)."""
    batch, time, width = x.shape
    return x.astype(np.float64).reshape(batch, time, heads, width // heads).transpose(0, 2, 1, 3)


def _join(out: np.ndarray, x: np.ndarray) -> None:
    out[...] = x.transpose(0, 2, 1, 3).reshape(out.shape)


def _seen_product(weights: np.ndarray, seen: np.ndarray, x: np.ndarray) -> np.ndarray:
    """weights @ x, without the terms that are not seen: zero times a NaN in x would be NaN."""
    weights = np.where(seen, weights, 0)
    if np.isfinite(x).all():
        return weights @ x
    return np.where(seen[..., None], weights[..., None] * x[:, :, None], 0).sum(axis=-2)


def _weights(
    q: np.ndarray, k: np.ndarray, mask: Any, key: Any, params: Sequence[Any]
) -> tuple[np.ndarray, np.ndarray, Any]:
    """What each query sees, its probabilities, and dropout's factors."""
    _, causal, p, stream = params
    scores = q @ k.mT / np.sqrt(max(q.shape[-1], 1))
    queries, keys = scores.shape[2:]
    seen = np.ones(scores.shape, bool) if mask is None else mask
    if causal:
        seen = seen & np.tri(queries, keys, keys - queries, bool)
    most = scores.max(axis=-1, keepdims=True, where=seen, initial=-np.inf)
    terms = np.where(seen, np.exp(scores - most), 0)
    probabilities = np.where(seen, terms / terms.sum(axis=-1, keepdims=True), 0)
    return seen, probabilities, 1 if key is None else dropout.factors(seen.shape, key, p, stream)


def attention(outs: Arrays, ins: Arrays, params: Sequence[Any]) -> None:
    q, k, v = (_split(x, params[0]) for x in ins[:3])
    seen, probabilities, kept = _weights(q, k, ins[3], ins[4], params)
    _join(outs[0], _seen_product(probabilities * kept, seen, v))
    outs[1][...] = 0  # the gradient starts again from q and k


def attention_grad(outs: Arrays, ins: Arrays, params: Sequence[Any]) -> None:
    g, q, k, v = (_split(x, params[0]) for x in ins[:4])
    seen, probabilities, kept = _weights(q, k, ins[5], ins[6], params)
    slopes = np.where(seen, g @ v.mT * kept, 0)
    slopes -= (probabilities * slopes).sum(axis=-1, keepdims=True)
    dscores = probabilities * slopes / np.sqrt(max(q.shape[-1], 1))
    _join(outs[0], _seen_product(dscores, seen, k))
    _join(outs[1], _seen_product(dscores.mT, seen.mT, q))
    _join(outs[2], _seen_product((probabilities * kept).mT, seen.mT, g))


KERNELS = {"attention": attention, "attention_grad": attention_grad}
