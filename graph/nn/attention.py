"""MultiheadAttention: the projections around the fused `ops.attention`."""

from __future__ import annotations

from functools import partial
from math import sqrt
from typing import Any

import numpy as np

from graph import ops
from graph.core.leaves import apply
from graph.core.parameter import Parameter
from graph.core.value import Value
from graph.engines.dtypes import FLOAT64
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape
from graph.nn.attention_weights import AttentionWeights, MergedMask
from graph.nn.initialisation import Rng, generator, normal_draws
from graph.nn.linear import Linear
from graph.nn.module import Module
from graph.nn.shapes import reshape_by
from graph.ops.arguments import check_bool, check_count, check_nonnegative


class MultiheadAttention(Module):
    """On (time, batch, width), or (batch, time, width) if `batch_first`, or (time, width)."""

    _shown = ("embed_dim", "num_heads", "dropout", "kdim", "vdim", "batch_first")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
    ) -> None:
        super().__init__(name, dtype)
        what, rng = name or "MultiheadAttention", generator(rng)
        self.embed_dim = width = check_count(embed_dim, f"{what}: embed_dim")
        self.num_heads = check_count(num_heads, f"{what}: num_heads")
        if width % self.num_heads:
            raise GraphError(f"{what}: num_heads={num_heads} does not divide embed_dim={width}")
        self.head_dim = width // self.num_heads
        self.kdim = width if kdim is None else check_count(kdim, f"{what}: kdim")
        self.vdim = width if vdim is None else check_count(vdim, f"{what}: vdim")
        self.dropout = check_nonnegative(dropout, f"{what}: dropout", most=1)
        self.batch_first = check_bool(batch_first, f"{what}: batch_first")
        self.add_zero_attn = check_bool(add_zero_attn, f"{what}: add_zero_attn")

        def glorot(field: str, rows: int, columns: int, used: bool) -> Parameter | None:
            """Uniform within sqrt(6 / (rows + columns)) of zero."""
            shape = self._shape(rows, columns)
            return self._uniform(field, shape, (rows + columns) / 6, rng) if used else None

        def extra_row(field: str) -> Parameter:
            return self._parameter(field, normal_draws(rng, (1, 1, width), FLOAT64) / sqrt(width))

        packed = self.kdim == self.vdim == width
        self.in_proj_weight = glorot("in_proj_weight", 3 * width, width, packed)
        self.q_proj_weight = glorot("q_proj_weight", width, width, not packed)
        self.k_proj_weight = glorot("k_proj_weight", width, self.kdim, not packed)
        self.v_proj_weight = glorot("v_proj_weight", width, self.vdim, not packed)
        self.in_proj_bias = self._parameter("in_proj_bias", np.zeros(3 * width)) if bias else None
        self.bias_k = extra_row("bias_k") if add_bias_kv else None
        self.bias_v = extra_row("bias_v") if add_bias_kv else None
        inner_name = f"{name}.out_proj" if name else None
        self.out_proj = Linear(width, width, bias, name=inner_name, dtype=dtype, rng=rng)
        if self.out_proj.bias is not None:
            self.out_proj.bias.data = np.zeros(width)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Value, Value | None]:
        """Returns the output and the weights, which cost nothing unless a graph uses them.

        In a bool mask true hides a key, and a float mask is added to the scores. `is_causal` hides
        from query i the keys after i, and needs no `attn_mask`.
        """
        is_causal = check_bool(is_causal, "MultiheadAttention: is_causal")
        q, k, v = (self._batch_first(x, query) for x in self._project(query, key, value))
        extra_keys = (self.bias_k is not None) + self.add_zero_attn
        # The kernel lines the last query up with the last key, which is the same at equal lengths.
        causal = is_causal and query is key and not extra_keys
        mask = None
        if attn_mask is not None or key_padding_mask is not None or is_causal != causal:
            merge = MergedMask(self.num_heads, is_causal != causal, extra_keys)
            sizes = q.shape[0], q.shape[1], k.shape[1]
            mask = apply(merge, attn_mask, key_padding_mask, *sizes, optional=(0, 1))
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        mixed = self._named(ops.attention(q, k, v, self.num_heads, causal, mask, self.dropout))
        output = mixed if self.batch_first else ops.swapaxes(mixed, 0, 1)
        output = self.out_proj(reshape_by(_shape_of_query, output, query))
        if not check_bool(need_weights, "MultiheadAttention: need_weights"):
            return output, None
        assert mixed.op is not None
        op = AttentionWeights(mixed.op, self.num_heads, causal, self.dropout)
        weights = apply(op, q, k, mask, optional=(2,))
        weights = weights.mean(1) if average_attn_weights else weights
        return output, reshape_by(_batched_as_query, weights, query)

    def _project(self, *inputs: Any) -> list[Value]:
        parts = [slice(i * self.embed_dim, (i + 1) * self.embed_dim) for i in range(3)]
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and inputs[0] is inputs[1] is inputs[2]:
            together = ops.linear(inputs[0], packed, bias)
            return [together[..., part] for part in parts]
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        return [
            ops.linear(
                x, own if packed is None else packed[part], None if bias is None else bias[part]
            )
            for x, own, part in zip(inputs, separate, parts)
        ]

    def _batch_first(self, x: Value, query: Any) -> Value:
        x = reshape_by(partial(_with_batch, 0 if self.batch_first else 1), x, query)
        return x if self.batch_first else ops.swapaxes(x, 0, 1)

    def _extended(self, x: Value, learned: Parameter | None) -> Value:
        """The keys or values, and after them the learned row and the row of zeros, if any."""
        if learned is not None:
            x = ops.concatenate([x, ops.broadcast_to(learned, (x.shape[0], 1, self.embed_dim))], 1)
        return ops.pad(x, {1: (0, 1)}) if self.add_zero_attn else x


def _with_batch(axis: int, shape: Shape, query: Shape) -> Shape:
    if len(query) not in (2, 3) or len(shape) != len(query):
        raise GraphError(
            "query, key and value must all have three axes, or two with no batch; "
            f"query has shape {query}"
            + f" and another {len(shape)} axes"
            * (len(shape) != len(query))
        )
    return shape if len(shape) == 3 else (*shape[:axis], 1, *shape[axis:])


def _shape_of_query(shape: Shape, query: Shape) -> Shape:
    return query


def _batched_as_query(shape: Shape, query: Shape) -> Shape:
    return shape if len(query) == 3 else shape[1:]
