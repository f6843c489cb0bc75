"""A GPT: pre-norm blocks, learned positions, a tanh-GELU MLP and an untied head."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graph import Value, checkpoint, nn, ops


@dataclass(frozen=True)
class Config:
    vocabulary: int
    context: int = 64
    width: int = 96
    layers: int = 2
    heads: int = 4
    dropout: float = 0.0
    checkpoint: bool = False
    dtype: str = "float32"


class Block:
    def __init__(self, config: Config, name: str, rng: np.random.Generator) -> None:
        width, dtype = config.width, config.dtype
        self.config = config
        self.norm1 = nn.LayerNorm(width, name=f"{name}.norm1", dtype=dtype)
        self.qkv = nn.Linear(width, 3 * width, name=f"{name}.qkv", dtype=dtype, rng=rng)
        self.mix = nn.Linear(width, width, name=f"{name}.mix", dtype=dtype, rng=rng)
        self.norm2 = nn.LayerNorm(width, name=f"{name}.norm2", dtype=dtype)
        self.up = nn.Linear(width, 4 * width, name=f"{name}.up", dtype=dtype, rng=rng)
        self.down = nn.Linear(4 * width, width, name=f"{name}.down", dtype=dtype, rng=rng)

    def __call__(self, x: Value) -> Value:
        width, p = self.config.width, self.config.dropout
        qkv = self.qkv(self.norm1(x))
        q, k, v = (qkv[..., i * width : (i + 1) * width] for i in range(3))
        attended = ops.attention(q, k, v, self.config.heads, causal=True, dropout_p=p)
        x = x + ops.dropout(self.mix(attended), p)
        hidden = ops.gelu(self.up(self.norm2(x)), approximate="tanh")
        return x + ops.dropout(self.down(hidden), p)


class GPT:
    def __init__(self, config: Config, seed: int = 0) -> None:
        rng, width, dtype = np.random.default_rng(seed), config.width, config.dtype
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, width, name="tokens", dtype=dtype, rng=rng)
        self.places = nn.Embedding(config.context, width, name="places", dtype=dtype, rng=rng)
        for table in (self.tokens, self.places):
            table.weight.data *= 0.1
        self.blocks = [Block(config, f"block{i}", rng) for i in range(config.layers)]
        self.norm = nn.LayerNorm(width, name="norm", dtype=dtype)
        self.head = nn.Linear(width, config.vocabulary, name="head", dtype=dtype, rng=rng)

    def __call__(self, ids: Value) -> Value:
        """ids (batch, time) -> logits (batch, time, vocabulary)"""
        x = self.tokens(ids) + self.places(ops.arange(ids.shape[1]))
        for block in self.blocks:
            x = checkpoint(block, x) if self.config.checkpoint else block(x)
        return self.head(self.norm(x))
