"""Fused multi-head attention. It saves two numbers a query, and never the scores."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import BOOL
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_bool, check_int, check_nonnegative
from graph.ops.dropout import dropout, torch_dropout
from graph.ops.masked_matmul import masked_product, masked_scores
from graph.ops.selection import where
from graph.ops.slicing import arange
from graph.ops.softmax import softmax
from graph.ops.view import broadcast_to, swapaxes

__all__ = ["attention"]


def _dense_rows(ctx: Context, x: Tensor) -> Tensor:
    """The kernel takes any strides but the last, so slices of one projection need no copy."""
    return x if x.strides[2] == 1 else ctx.contiguous(x)


def _check_mask(mask: Tensor, scores: Shape) -> None:
    if mask.dtype != BOOL:
        raise GraphError(f"the mask must be bool, true where a key may be seen, not {mask.dtype}")
    if mask.ndim > 4 or any(m not in (1, n) for m, n in zip(mask.shape[::-1], scores[::-1])):
        raise GraphError(
            f"a mask of shape {mask.shape} does not broadcast to "
            f"(batch, heads, queries, keys) = {scores}"
        )


class Attention(Composite):
    name = "attention"
    floats = (0, 1, 2)
    kernels = ("attention", "attention_grad")

    def __init__(self, heads: int, causal: bool, dropout_p: float) -> None:
        self.heads = check_int(heads, "attention: heads")
        self.causal = int(check_bool(causal, "attention: causal"))
        if self.heads < 1:
            raise GraphError(f"attention: heads must be at least 1, not {heads}")
        self.p = check_nonnegative(dropout_p, "attention: dropout_p", most=1)
        self.random = self.p > 0

    def infer(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Spec:
        shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
        if not q.ndim == k.ndim == v.ndim == 3:
            raise GraphError(f"q, k and v must be (batch, time, heads * dim): {shapes}")
        if q.shape[::2] != k.shape[::2]:
            raise GraphError(f"q and k must have the same batch and width: {shapes}")
        if k.shape[:2] != v.shape[:2]:
            raise GraphError(f"k and v must have the same batch and time: {shapes}")
        if any(x.shape[2] == 0 or x.shape[2] % self.heads for x in (q, v)):
            raise GraphError(f"widths must be positive multiples of {self.heads} heads: {shapes}")
        if mask is not None:
            _check_mask(mask, (q.shape[0], self.heads, q.shape[1], k.shape[1]))
        return Spec((*q.shape[:2], v.shape[2]), q.dtype)

    def define(
        self, ctx: Context, q: Operand, k: Operand, v: Operand, mask: Operand | None
    ) -> Value:
        (batch, queries, width), keys = q.shape, k.shape[1]
        q_heads, k_heads, v_heads = (
            swapaxes(x.reshape((*x.shape[:2], self.heads, x.shape[2] // self.heads)), 1, 2)
            for x in (q, k, v)
        )
        q_heads = q_heads * (width // self.heads) ** -0.5
        seen: Value | None = mask
        if self.causal:
            earlier = arange(keys) <= arange(keys - queries, keys)[:, None]
            seen = earlier if seen is None else seen & earlier
        if seen is None:
            out = dropout(softmax(q_heads @ swapaxes(k_heads, 2, 3)), self.p) @ v_heads
        else:
            seen = broadcast_to(seen, (batch, self.heads, queries, keys))
            # A query that sees no key keeps its scores of zero, since a row of -inf gives NaN.
            finite = seen | (seen.sum(-1, keepdims=True) == 0)
            weights = softmax(where(finite, masked_scores(q_heads, k_heads, seen), -inf))
            out = masked_product(dropout(weights, self.p), v_heads, seen)
        return swapaxes(out, 1, 2).reshape(batch, queries, v.shape[2])

    def forward(self, ctx: Context, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = _dense_rows(ctx, q), _dense_rows(ctx, k), _dense_rows(ctx, v)
        rows = q.shape[0], self.heads, q.shape[1]
        mask = None if mask is None else mask.broadcast((*rows, k.shape[1]))
        out, stats = ctx.output(), ctx.empty((*rows, 2), q.dtype)
        self._launch(ctx, "attention", (out, stats), (q, k, v, mask))
        ctx.save(q, k, v, stats, mask)
        return out

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = _dense_rows(ctx, grad)
        grads = [ctx.empty(*spec) for spec in ctx.inputs[:3]]
        self._launch(ctx, "attention_grad", grads, (grad, *ctx.saved))
        return (*grads, None)

    def _launch(self, ctx: Context, kernel: str, outs: Any, ins: Any) -> None:
        key = ctx.key if self.random else None
        ctx.launch(kernel, outs, (*ins, key), (self.heads, self.causal, self.p, ctx.stream))


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    def qkv(batch: int, queries: int, keys: int, width: int, v_width: int) -> list[np.ndarray]:
        shapes = (queries, width), (keys, width), (keys, v_width)
        return [rng.normal(size=(batch, *shape)) for shape in shapes]

    yield Sample(*qkv(2, 5, 7, 6, 4), 2)
    yield Sample(*qkv(1, 19, 19, 3, 3), 1, causal=True)
    yield Sample(*qkv(2, 1, 9, 4, 4), 2, causal=True, mask=rng.random((2, 1, 1, 9)) < 0.7)
    yield Sample(*qkv(1, 6, 4, 3, 6), 3, causal=True, mask=rng.random((6, 4)) < 0.7)
    yield Sample(*qkv(2, 5, 6, 4, 2), 2, dropout_p=0.3)
    yield Sample(*qkv(0, 3, 3, 4, 4), 2)


def _twin(
    torch: Any,
    q: Any,
    k: Any,
    v: Any,
    heads: int,
    causal: bool = False,
    mask: Any = None,
    dropout_p: float = 0.0,
) -> Any:
    queries, keys = q.shape[1], k.shape[1]
    q, k, v = (x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2) for x in (q, k, v))
    seen = q.new_ones(queries, keys, dtype=bool).tril(keys - queries if causal else keys)
    seen = seen if mask is None else seen & mask
    attend = torch.nn.functional.scaled_dot_product_attention
    if dropout_p:
        identity = torch.eye(keys).to(q).expand(*k.shape[:2], keys, keys)
        out = torch_dropout(torch, attend(q, k, identity, seen), dropout_p) @ v
    else:
        out = attend(q, k, v, seen)
    return out.transpose(1, 2).flatten(2)


@register(
    _samples,
    _twin,
    tolerance="accumulating",
    differs="Causal queries line up with the end of the keys, and a masked key has no effect even "
    "when it holds NaN.",
)
def attention(
    q: Any,
    k: Any,
    v: Any,
    heads: int,
    causal: bool = False,
    mask: Any = None,
    dropout_p: float = 0.0,
) -> Value:
    """softmax(q k^T / sqrt(dim)) v for each head, on (batch, time, heads * dim).

    `mask` broadcasts to (batch, heads, queries, keys) and is true where a key may be seen. With
    `causal`, the last query lines up with the last key. A query that sees no key gives 0.
    """
    return apply(Attention(heads, causal, dropout_p), q, k, v, mask, optional=(3,))
