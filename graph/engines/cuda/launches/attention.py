"""Attention and its gradients. The tuples here fill the structs of attention.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph.engines.cuda.lowering import CONSTANTS, Lowering, ceil_div, floats_of
from graph.engines.tensor import Tensor

_TILE = CONSTANTS["ATTENTION_TILE"]


def _sequence(t: Tensor, heads: int, group: int = 1, scale: float = 1.0) -> tuple[Any, ...]:
    return floats_of(t), *t.strides[:2], t.shape[1], t.shape[2] // heads, group, float(scale)


def _strides(t: Tensor | None) -> tuple[int, ...]:
    return (0,) * 4 if t is None else t.strides


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stats: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    key: Tensor | None,
    heads: int,
    kv_heads: int,
    causal: bool,
    scale: float,
    p: float,
    stream: int,
) -> tuple[Any, ...]:
    shared = [_sequence(t, kv_heads, heads // kv_heads) for t in (k, v)]
    pairs = (mask, _strides(mask)), (floats_of(bias), _strides(bias))
    return _sequence(q, heads, scale=scale), *shared, stats, *pairs, key, heads, causal, stream, p


def _add(to: Lowering, kernel: str, results: Sequence[Tensor], heads: int, *arguments: Any) -> None:
    """Adds a block for each head and each tile of the results' times and columns. Results with no
    columns still get one tile, which writes the statistics."""
    batch, times, width = max(t.shape for t in results)
    column_tiles = max(ceil_div(width // heads, _TILE), 1)
    blocks = batch * heads * ceil_div(times, _TILE) * column_tiles
    to.blocks(f"attention.{kernel}", results[0].dtype, blocks, *arguments, column_tiles)


def attention(to: Lowering, out: Tensor, heads: int, **rest: Any) -> None:
    kernel = "attention_one_query" if out.shape[1] == 1 else "attention"
    _add(to, kernel, [out], heads, _problem(heads=heads, **rest), _sequence(out, heads))


def attention_grad(
    to: Lowering,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dbias: Tensor | None,
    g: Tensor,
    stats: Tensor,
    heads: int,
    kv_heads: int,
    **rest: Any,
) -> None:
    shared = _problem(stats=stats, heads=heads, kv_heads=kv_heads, **rest), _sequence(g, heads)
    means = to.scratch(stats.shape[:3], stats.dtype)
    results = [_sequence(dq, heads), (dbias, _strides(dbias))]
    _add(to, "attention_query_grad", [dq], heads, *shared, *results, means)
    results = [_sequence(t, kv_heads, heads // kv_heads) for t in (dk, dv)]
    _add(to, "attention_key_grad", [dk, dv], kv_heads, *shared, *results, means)


LOWERINGS = [attention, attention_grad]
