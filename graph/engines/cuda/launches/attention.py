"""Attention and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from math import sqrt
from typing import Any

from graph.engines.cuda.launches.rows import Tensors
from graph.engines.cuda.lowering import Lowering, ceil_div
from graph.engines.tensor import Tensor

_SIZE = 64  # as in attention.cu, whose structs these fill


def _sequence(t: Tensor, heads: int) -> tuple[Any, ...]:
    return t, *t.strides[:2], t.shape[1], t.shape[2] // heads


def _attention(operands: Tensors, params: Sequence[Any]) -> tuple[Any, ...]:
    (q, k, v, stats, mask, key), (heads, causal, p, stream) = operands, params
    full = q.shape[0], heads, q.shape[1], k.shape[1]
    mask_strides = mask.broadcast(full).strides if mask else (0,) * 4
    scale = 1 / sqrt(max(q.shape[2] // heads, 1))
    sequences = [_sequence(t, heads) for t in (q, k, v)]
    return *sequences, stats, mask, mask_strides, key, heads, causal, stream, float(p), scale


def _add(to: Lowering, kernel: str, results: Sequence[Tensor], heads: int, *arguments: Any) -> None:
    """A block for each head, tile of times and slab of columns of the results. Results with no
    columns still get one slab, which writes the statistics."""
    batch, times, width = max(t.shape for t in results)
    slabs = max(ceil_div(width // heads, _SIZE), 1)
    blocks = batch * heads * ceil_div(times, _SIZE) * slabs
    to.blocks(f"attention.{kernel}", results[0].dtype, blocks, *arguments, slabs)


def attention(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[Any]) -> None:
    (out, stats), heads = outs, params[0]
    shared = _attention((*ins[:3], stats, *ins[3:]), params)
    _add(to, "attention", [out], heads, shared, _sequence(out, heads))


def attention_grad(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[Any]) -> None:
    heads, stats = params[0], ins[4]
    g, dq, dk, dv = (_sequence(t, heads) for t in (ins[0], *outs))
    shared, means = _attention(ins[1:], params), to.scratch(stats.shape[:3], stats.dtype)
    _add(to, "attention_query_grad", outs[:1], heads, shared, g, dq, means)
    _add(to, "attention_key_grad", outs[1:], heads, shared, g, dk, dv, means)


LOWERINGS = {"attention": attention, "attention_grad": attention_grad}
