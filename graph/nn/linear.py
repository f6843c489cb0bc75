"""Layers that are one matrix."""

from __future__ import annotations

from typing import Any

from graph import ops
from graph.core.value import Value
from graph.nn.initialisation import Rng, generator
from graph.nn.module import Module


class Linear(Module):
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
        self.weight = self._uniform("weight", shape, in_features, rng)
        self.bias = self._uniform("bias", shape[:1], in_features, rng) if bias else None

    def forward(self, x: Any) -> Value:
        return self._named(ops.linear(x, self.weight, self.bias))


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        name: str | None = None,
        dtype: Any = "float32",
        rng: Rng = None,
    ) -> None:
        super().__init__(name, dtype)
        shape = self._shape(num_embeddings, embedding_dim)
        self.weight = self._parameter("weight", generator(rng).standard_normal(shape, self._dtype))

    def forward(self, ids: Any) -> Value:
        return self._named(ops.embedding(ids, self.weight))
