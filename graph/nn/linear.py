"""Layers that are one matrix."""

from __future__ import annotations

from typing import Any

from graph import ops
from graph.core.value import Value
from graph.engines.dtypes import widened
from graph.engines.errors import GraphError
from graph.nn.initialisation import Rng, generator, normal_draws
from graph.nn.module import Module
from graph.nn.signatures import also_takes
from graph.ops.arguments import check_int


class Linear(Module):
    _shown = ("in_features", "out_features", "bias")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
    ) -> None:
        super().__init__(name, dtype)
        shape, rng = self._shape(out_features, in_features), generator(rng)
        self.out_features, self.in_features = shape
        self.weight = self._uniform("weight", shape, in_features, rng)
        self.bias = self._uniform("bias", shape[:1], in_features, rng) if bias else None

    def forward(self, x: Any) -> Value:
        return self._named(ops.linear(x, self.weight, self.bias))


class Embedding(Module):
    """The row `padding_idx` starts as zeros, and gets no gradient."""

    _shown = ("num_embeddings", "embedding_dim", "padding_idx")

    @also_takes("padding_idx")
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(name, dtype)
        self.num_embeddings, self.embedding_dim = shape = self._shape(num_embeddings, embedding_dim)
        what, rows = f"{name or 'Embedding'}: padding_idx", shape[0]
        if padding_idx is not None and not -rows <= check_int(padding_idx, what) < rows:
            raise GraphError(f"{what} {padding_idx} is out of range for {rows} embeddings")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        table = normal_draws(generator(rng), shape, widened(self._dtype))
        if self.padding_idx is not None:
            table[self.padding_idx] = 0
        self.weight = self._parameter("weight", table)

    def forward(self, ids: Any) -> Value:
        return self._named(ops.embedding(ids, self.weight, padding_idx=self.padding_idx))
