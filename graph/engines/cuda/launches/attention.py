"""Attention and its gradients. The tuples here fill the structs of attention.cu."""

from __future__ import annotations

from collections.abc import Sequence
from math import sqrt
from typing import Any

from graph.engines.cuda.lowering import CONSTANTS, Lowering, ceil_div
from graph.engines.tensor import Tensor

_TILE = CONSTANTS["ATTENTION_TILE"]


def _sequence(t: Tensor, heads: int) -> tuple[Any, ...]:
    return t, *t.strides[:2], t.shape[1], t.shape[2] // heads


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stats: Tensor,
    mask: Tensor | None,
    key: Tensor | None,
    heads: int,
    causal: bool,
    p: float,
    stream: int,
) -> tuple[Any, ...]:
    full = q.shape[0], heads, q.shape[1], k.shape[1]
    mask_strides = (0,) * 4 if mask is None else mask.broadcast(full).strides
    scale = 1 / sqrt(max(q.shape[2] // heads, 1))
    sequences = [_sequence(t, heads) for t in (q, k, v)]
    return *sequences, stats, mask, mask_strides, key, heads, causal, stream, p, scale


def _add(to: Lowering, kernel: str, results: Sequence[Tensor], heads: int, *arguments: Any) -> None:
    """Adds a block for each head and each tile of the results' times and columns. Results with no
    columns still get one tile, which writes the statistics."""
    batch, times, width = max(t.shape for t in results)
    column_tiles = max(ceil_div(width // heads, _TILE), 1)
    blocks = batch * heads * ceil_div(times, _TILE) * column_tiles
    to.blocks(f"attention.{kernel}", results[0].dtype, blocks, *arguments, column_tiles)


def attention(to: Lowering, out: Tensor, heads: int, **rest: Any) -> None:
    _add(to, "attention", [out], heads, _problem(heads=heads, **rest), _sequence(out, heads))


def attention_grad(
    to: Lowering,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    g: Tensor,
    stats: Tensor,
    heads: int,
    **rest: Any,
) -> None:
    shared = _problem(stats=stats, heads=heads, **rest), _sequence(g, heads)
    means = to.scratch(stats.shape[:3], stats.dtype)
    _add(to, "attention_query_grad", [dq], heads, *shared, _sequence(dq, heads), means)
    results = _sequence(dk, heads), _sequence(dv, heads)
    _add(to, "attention_key_grad", [dk, dv], heads, *shared, *results, means)


LOWERINGS = [attention, attention_grad]
