"""Scaled dot-product attention, on the fused op."""

from __future__ import annotations

from math import inf, prod

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.dtypes import BOOL
from graph.engines.tensor import Shape
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.operands import known
from graph.torch.lower.table import rule


@rule(aten.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    result: Var,
) -> Value:
    shape, (queries, width) = result.shape, result.shape[-2:]
    if 0 in (result.size, key.shape[-2]):
        return (query.sum() + key.sum() + value.sum()) * ops.zeros(shape, query.dtype)
    if is_causal:
        key, value, attn_mask, is_causal = _from_the_top_left(queries, key, value, attn_mask)
    if len(shape) < 4 and not enable_gqa:  # each row of the batch then has one head
        query, key, value = map(_with_one_head, (query, key, value))
        attn_mask = None if attn_mask is None else _with_one_head(attn_mask)
        shape = (*shape[:-2], 1, queries, width)
    batch, heads = shape[:-3], shape[-3]
    kv_heads = _heads(key) if _heads(key) == _heads(value) else heads
    out = ops.attention(
        _merged(query, batch, heads),
        _merged(key, batch, kv_heads),
        _merged(value, batch, kv_heads),
        heads,
        is_causal,
        None if attn_mask is None else _mask(attn_mask, batch),
        dropout_p,
        scale=scale,
    )
    return ops.swapaxes(out.reshape(prod(batch), queries, heads, width), 1, 2).reshape(result.shape)


def _from_the_top_left(
    queries: int, key: Operand, value: Operand, mask: Operand | None
) -> tuple[Operand, Operand, Operand | None, bool]:
    """PyTorch lines the first query up with the first key, and our op the last with the last.
    The flag says whether the op's own causal mask is still needed."""
    keys = key.shape[-2]
    if keys > queries:  # no query sees the last keys
        key, value = known(key[..., :queries, :]), known(value[..., :queries, :])
        if mask is not None and mask.ndim and mask.shape[-1] > 1:
            mask = known(mask[..., :queries])
    if keys >= queries:
        return key, value, mask, True
    seen = ops.arange(keys) <= ops.arange(queries)[:, None]
    if mask is not None:
        seen = seen & mask if mask.dtype == BOOL else ops.where(seen, mask, -inf)
    return key, value, known(seen), False


def _with_one_head(x: Operand) -> Operand:
    return known(ops.expand_dims(x, -3)) if x.ndim > 2 else x


def _heads(x: Operand) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _merged(x: Operand, batch: Shape, heads: int) -> Value:
    """(..., heads, time, dim) as (batch, time, heads * dim). That undoes the usual split of a
    projection into heads, so it is a view, and so is its gradient."""
    own, (time, dim) = _heads(x), x.shape[-2:]
    y: Value = ops.swapaxes(x, -3, -2) if x.ndim > 2 else ops.expand_dims(x, 1)
    if own != heads or x.shape[:-3] != batch:
        y = ops.broadcast_to(ops.expand_dims(y, -2), (*batch, time, own, heads // own, dim))
    return y.reshape(prod(batch), time, heads * dim)


def _mask(mask: Operand, batch: Shape) -> Value:
    """With at most one batch axis."""
    if mask.ndim < 4 or len(batch) == 1:
        return mask
    if prod(mask.shape[:-3]) == 1:
        return mask.reshape(mask.shape[-3:])
    last = mask.shape[-3:]
    return ops.broadcast_to(mask, (*batch, *last)).reshape(prod(batch), *last)
