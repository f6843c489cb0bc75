"""The mask and the weights of `MultiheadAttention`. They are ops, since they depend on ranks and
dtypes that are known only when the graph runs."""

from __future__ import annotations

from functools import reduce
from math import inf, sqrt
from operator import add, and_
from typing import Any

from graph import ops
from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand, full
from graph.core.op import Op
from graph.core.value import Value
from graph.engines.dtypes import BOOL, is_float, promote
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor


class MergedMask(Composite):
    """The mask of `ops.attention`, from PyTorch's `attn_mask` and `key_padding_mask`, in which true
    hides a key and a float is added to its score. The other operands are the sizes of the batch,
    the queries and the keys. Every query sees the `extra_keys` that follow those."""

    name = "attention_mask"
    numbers = True

    def __init__(self, heads: int, causal: bool, extra_keys: int) -> None:
        self.heads, self.causal, self.extra_keys = heads, causal, extra_keys

    def has_gradient(self, position: int) -> bool:
        return position < 2

    def infer(self, pairs: Any, padding: Any, *sizes: int) -> Spec:
        batch, queries, keys = sizes
        _check(pairs, "attn_mask", (queries, keys), (batch * self.heads, queries, keys))
        _check(padding, "key_padding_mask", (batch, keys), *[(keys,)] * (batch == 1))
        dtypes = [mask.dtype for mask in (pairs, padding) if mask is not None]
        by_head = pairs is not None and pairs.ndim == 3
        shape = (
            batch if by_head or padding is not None else 1,
            self.heads if by_head else 1,
            queries if self.causal or pairs is not None else 1,
            keys + self.extra_keys,
        )
        return Spec(shape, reduce(promote, dtypes, BOOL))

    def define(self, ctx: Context, pairs: Any, padding: Any, *sizes: int) -> Value:
        batch, queries, keys = sizes
        shape, dtype = self.infer(pairs, padding, *sizes)
        seen = [ops.arange(keys) <= ops.arange(queries)[:, None]] if self.causal else []
        added = []
        by_pair = shape[:2] if pairs is not None and pairs.ndim == 3 else ()
        for mask, leading in ((pairs, (*by_pair, queries)), (padding, (batch, 1, 1))):
            if mask is not None and mask.dtype == BOOL:
                seen.append(~mask.reshape(*leading, keys))
            elif mask is not None:
                added.append(mask.reshape(*leading, keys).astype(dtype))
        merged = reduce(add, added) if added else reduce(and_, seen)
        if added and seen:
            merged = ops.where(reduce(and_, seen), merged, -inf)
        merged = ops.broadcast_to(merged, (*shape[:3], keys))
        if not self.extra_keys:
            return merged
        return ops.concatenate([merged, full((*shape[:3], self.extra_keys), dtype, not added)], -1)


def _check(mask: Any, what: str, *shapes: Shape) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor | Operand) or mask.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise GraphError(f"{what} must have shape {wanted}, not {getattr(mask, 'shape', ())}")
    if mask.dtype != BOOL and not is_float(mask.dtype):
        raise GraphError(f"{what} must be bool, true for a hidden key, or float; not {mask.dtype}")


class AttentionWeights(Composite):
    """(batch, heads, queries, keys): the weights that the fused `attention` applies and never
    stores, after the same dropout."""

    name = "attention_weights"
    floats = (0, 1)

    def __init__(self, attention: Op, heads: int, causal: bool, dropout_p: float) -> None:
        self.attention, self.heads, self.causal, self.p = attention, heads, causal, dropout_p
        self.random = attention.random

    @property
    def random_source(self) -> Op:
        return self.attention.random_source

    def infer(self, q: Tensor, k: Tensor, mask: Tensor | None) -> Spec:
        if q.shape[0] != k.shape[0]:
            raise GraphError(f"q and k must have the same batch: q is {q.shape}, k is {k.shape}")
        return Spec((q.shape[0], self.heads, q.shape[1], k.shape[1]), q.dtype)

    def define(self, ctx: Context, q: Operand, k: Operand, mask: Operand | None) -> Value:
        dim = q.shape[2] // self.heads
        queries = q.reshape(*q.shape[:2], self.heads, dim).transpose(0, 2, 1, 3)
        keys = k.reshape(*k.shape[:2], self.heads, dim).transpose(0, 2, 3, 1)
        scores = (queries * (1 / sqrt(dim))) @ keys
        seen = [ops.arange(k.shape[1]) <= ops.arange(q.shape[1])[:, None]] if self.causal else []
        if mask is not None and mask.dtype == BOOL:
            seen.append(mask)
        elif mask is not None:
            scores = scores + mask.astype(q.dtype)
            seen.append(mask != -inf)
        if not seen:
            return ops.dropout(ops.softmax(scores), self.p)
        visible = reduce(and_, seen)
        # A query that sees no key gets weights of zero, where a row of -inf would give NaN.
        hidden_score = ops.where(visible.sum(-1, keepdims=True) > 0, -inf, 0.0)
        weights = ops.softmax(ops.where(visible, scores, hidden_score))
        return ops.dropout(ops.where(visible, weights, 0.0), self.p)
