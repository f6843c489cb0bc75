"""Fused multi-head attention. It saves two numbers a query, and never the scores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf, isfinite, sqrt
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import float_type
from graph.core.registry import Sample, register
from graph.core.value import Size, Value
from graph.engines.dtypes import BOOL, INT64, is_float, widened
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_bool, check_count, check_float, check_int, check_nonnegative
from graph.ops.common import unbroadcast
from graph.ops.dropout import dropout, torch_dropout
from graph.ops.masked_matmul import masked_product, masked_scores
from graph.ops.selection import where
from graph.ops.slicing import arange
from graph.ops.softmax import softmax
from graph.ops.view import broadcast_to, swapaxes

__all__ = ["attention"]


def _dense_rows(ctx: Context, x: Tensor) -> Tensor:
    """The kernel takes any strides but the last, so slices of one projection need no copy."""
    return x if x.strides[-1] == 1 else ctx.contiguous(x)


def _check_mask(mask: Tensor, scores: Shape) -> None:
    if mask.dtype == INT64:
        raise GraphError(
            "the mask must be bool, true where a key may be seen, or floats to add to the "
            f"scores, not {mask.dtype}"
        )
    if mask.ndim > 4 or any(m not in (1, n) for m, n in zip(mask.shape[::-1], scores[::-1])):
        raise GraphError(
            f"a mask of shape {mask.shape} does not broadcast to "
            f"(batch, heads, queries, keys) = {scores}"
        )


def _check_scale(scale: Any) -> float:
    if not isfinite(check_float(scale, "attention: scale")):
        raise GraphError(f"attention: scale must be finite, not {scale}")
    return float(scale)


def _split_heads(x: Operand, heads: int, group: int = 1) -> Value:
    """(batch, time, heads * dim) as (batch, heads * group, time, dim), each head `group` times."""
    batch, time, dim = *x.shape[:2], x.shape[2] // heads
    split = x.reshape(batch, time, heads, 1, dim)
    if group > 1:
        split = broadcast_to(split, (batch, time, heads, group, dim))
    return swapaxes(split.reshape(batch, time, heads * group, dim), 1, 2)


class Attention(Composite):
    """Its operands are q, k, v, the mask or None, and the scale, which is a number or None."""

    name = "attention"
    floats, narrow = (0, 1, 2), True
    numbers, tensors = True, (0, 1, 2, 3)
    kernels = ("attention", "attention_grad")

    def __init__(self, heads: int, kv_heads: int | None, causal: bool, dropout_p: float) -> None:
        self.heads = check_int(heads, "attention: heads")
        self.causal = int(check_bool(causal, "attention: causal"))
        if self.heads < 1:
            raise GraphError(f"attention: heads must be at least 1, not {heads}")
        self.kv_heads = None if kv_heads is None else check_count(kv_heads, "attention: kv_heads")
        if self.kv_heads and self.heads % self.kv_heads:
            raise GraphError(
                f"attention: kv_heads must divide the {heads} heads, and is {kv_heads}"
            )
        self.p = check_nonnegative(dropout_p, "attention: dropout_p", most=1)
        self.random = self.p > 0

    def casts(self, operands: Sequence[Any]) -> dict[int, np.dtype]:
        """A float mask takes the dtype that q, k and v compute in, so it never widens them."""
        casts, dtype = super().casts(operands), widened(self.stored_type(operands))
        mask = operands[3]
        if isinstance(mask, float) or (
            isinstance(mask, Tensor) and is_float(mask.dtype) and widened(mask.dtype) != dtype
        ):
            casts[3] = dtype
        return casts

    def stored_type(self, operands: Sequence[Any]) -> np.dtype:
        return float_type(*operands[:3])

    def _kv_heads(self, q: Shape, k: Shape) -> int:
        return k[2] // (q[2] // self.heads)

    def _scale(self, q: Shape, scale: float | None) -> float:
        return 1 / sqrt(q[2] // self.heads) if scale is None else _check_scale(scale)

    def infer(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: Any) -> Spec:
        shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
        if not q.ndim == k.ndim == v.ndim == 3:
            raise GraphError(f"q, k and v must be (batch, time, heads * dim): {shapes}")
        if q.shape[0] != k.shape[0]:
            raise GraphError(f"q and k must have the same batch: {shapes}")
        if k.shape[:2] != v.shape[:2]:
            raise GraphError(f"k and v must have the same batch and time: {shapes}")
        if q.shape[2] == 0 or q.shape[2] % self.heads:
            raise GraphError(f"widths must be positive multiples of {self.heads} heads: {shapes}")
        dim, kv_heads = q.shape[2] // self.heads, self._kv_heads(q.shape, k.shape)
        if k.shape[2] == 0 or k.shape[2] % dim or self.heads % kv_heads:
            raise GraphError(
                f"k's width must be {dim}, that of a head of q, times a divisor of the "
                f"{self.heads} heads: {shapes}"
            )
        if self.kv_heads not in (None, kv_heads):
            raise GraphError(f"kv_heads is {self.kv_heads}, and k has {kv_heads}: {shapes}")
        if v.shape[2] == 0 or v.shape[2] % kv_heads:
            raise GraphError(f"widths must be positive multiples of {kv_heads} heads: {shapes}")
        if mask is not None:
            _check_mask(mask, (q.shape[0], self.heads, q.shape[1], k.shape[1]))
        return Spec((*q.shape[:2], v.shape[2] // kv_heads * self.heads), float_type(q, k, v))

    def define(
        self, ctx: Context, q: Operand, k: Operand, v: Operand, mask: Operand | None, scale: Any
    ) -> Value:
        (batch, queries, _), keys = q.shape, k.shape[1]
        kv_heads = self._kv_heads(q.shape, k.shape)
        group = self.heads // kv_heads
        q_heads = _split_heads(q, self.heads) * self._scale(q.shape, scale)
        k_heads, v_heads = _split_heads(k, kv_heads, group), _split_heads(v, kv_heads, group)
        bias = mask if mask is not None and mask.dtype != BOOL else None
        seen: Value | None = mask if bias is None else bias != -inf
        if self.causal:
            earlier = arange(keys) <= arange(keys - queries, keys)[:, None]
            seen = earlier if seen is None else seen & earlier
        if seen is None:
            out = dropout(softmax(q_heads @ swapaxes(k_heads, 2, 3)), self.p) @ v_heads
        else:
            seen = broadcast_to(seen, (batch, self.heads, queries, keys))
            scores = masked_scores(q_heads, k_heads, seen)
            if bias is not None:
                scores = scores + where(seen, bias, 0)
            # A query that sees no key keeps its scores of zero, since a row of -inf gives NaN.
            finite = seen | (seen.sum(-1, keepdims=True) == 0)
            weights = softmax(where(finite, scores, -inf))
            out = masked_product(dropout(weights, self.p), v_heads, seen)
        return swapaxes(out, 1, 2).reshape(batch, queries, v.shape[2] * group)

    def forward(
        self, ctx: Context, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: Any
    ) -> Tensor:
        q, k, v = _dense_rows(ctx, q), _dense_rows(ctx, k), _dense_rows(ctx, v)
        scores, bias = (q.shape[0], self.heads, q.shape[1], k.shape[1]), None
        if mask is not None and mask.dtype == BOOL:
            mask = mask.broadcast(scores)
        elif mask is not None:
            rows = _dense_rows(ctx, mask.broadcast((*mask.shape[:-1], k.shape[1])))
            mask, bias = None, rows.broadcast(scores)
        out, stats = ctx.output(), ctx.empty((*scores[:3], 2), widened(q.dtype))
        self._launch(ctx, "attention", (out, stats), (q, k, v, mask, bias))
        ctx.save(q, k, v, stats, mask, bias)
        return out

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, bias = _dense_rows(ctx, grad), ctx.saved[-1]
        grads = [ctx.empty(*spec) for spec in ctx.inputs[:3]]
        dbias = None
        if bias is not None and ctx.needs[3]:
            dbias = ctx.empty(bias.shape, widened(bias.dtype))
        self._launch(ctx, "attention_grad", (*grads, dbias), (grad, *ctx.saved))
        return *grads, None if dbias is None else unbroadcast(ctx, dbias, ctx.inputs[3].shape), None

    def _launch(self, ctx: Context, kernel: str, outs: Any, ins: Any) -> None:
        q, k, _, _, scale = ctx.inputs
        kv_heads, scale = self._kv_heads(q.shape, k.shape), self._scale(q.shape, scale)
        params = self.heads, kv_heads, self.causal, scale, self.p, ctx.stream
        ctx.launch(kernel, outs, (*ins, ctx.key if self.random else None), params)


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
    q, k, v = qkv(2, 5, 3, 8, 2)
    yield Sample(q, k[..., :4], v, 4, mask=rng.normal(size=(4, 5, 3)), scale=0.9)
    yield Sample(q[:, :1], k[..., :2], v, 4, True, rng.normal(size=(2, 1, 1, 3)), kv_heads=1)


def _twin(
    torch: Any,
    q: Any,
    k: Any,
    v: Any,
    heads: int,
    causal: bool = False,
    mask: Any = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    kv_heads: int | None = None,
) -> Any:
    queries, keys, kv_heads = q.shape[1], k.shape[1], heads * k.shape[2] // q.shape[2]
    q, k, v = (
        x.unflatten(2, (n, x.shape[2] // n)).transpose(1, 2)
        for x, n in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    seen = q.new_ones(queries, keys, dtype=bool).tril(keys - queries if causal else keys)
    if mask is not None:
        seen = mask.where(seen, -inf) if mask.is_floating_point() else seen & mask

    def attend(v: Any) -> Any:
        functional = torch.nn.functional
        return functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)

    if dropout_p:
        identity = torch.eye(keys).to(q).expand(*k.shape[:2], keys, keys)
        weights = torch_dropout(torch, attend(identity), dropout_p)
        out = weights @ v.repeat_interleave(heads // kv_heads, 1)
    else:
        out = attend(v)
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
    *,
    scale: float | Size | None = None,
    kv_heads: int | None = None,
) -> Value:
    """softmax(scale * q k^T + mask) v for each head, on (batch, time, heads * dim).

    `scale` is 1 / sqrt(dim) by default. k and v may have fewer heads than q, each of which serves a
    run of q's. k's width tells how many, and must agree with `kv_heads` if that is given.

    `mask` broadcasts to (batch, heads, queries, keys). A bool one is true where a key may be seen.
    A float one is added to the scores, hides a key where it is -inf, and has a gradient. With
    `causal`, the last query lines up with the last key. A query that sees no key gives 0.
    """
    if not isinstance(scale, Size | None):
        scale = _check_scale(scale)
    op = Attention(heads, kv_heads, causal, dropout_p)
    return apply(op, q, k, v, mask, scale, optional=(3, 4))
