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


class Block(nn.Module):
    def __init__(self, config: Config, rng: np.random.Generator) -> None:
        super().__init__()
        width, dtype = config.width, config.dtype
        self.config = config
        self.norm1 = nn.LayerNorm(width, dtype=dtype)
        self.qkv = nn.Linear(width, 3 * width, dtype=dtype, rng=rng)
        self.mix = nn.Linear(width, width, dtype=dtype, rng=rng)
        self.norm2 = nn.LayerNorm(width, dtype=dtype)
        self.up = nn.Linear(width, 4 * width, dtype=dtype, rng=rng)
        self.down = nn.Linear(4 * width, width, dtype=dtype, rng=rng)

    def forward(self, x: Value) -> Value:
        width, p = self.config.width, self.config.dropout
        qkv = self.qkv(self.norm1(x))
        q, k, v = (qkv[..., i * width : (i + 1) * width] for i in range(3))
        attended = ops.attention(q, k, v, self.config.heads, causal=True, dropout_p=p)
        x = x + ops.dropout(self.mix(attended), p)
        hidden = ops.gelu(self.up(self.norm2(x)), approximate="tanh")
        return x + ops.dropout(self.down(hidden), p)


class GPT(nn.Module):
    def __init__(self, config: Config, seed: int = 0) -> None:
        super().__init__()
        rng, width, dtype = np.random.default_rng(seed), config.width, config.dtype
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, width, dtype=dtype, rng=rng)
        self.places = nn.Embedding(config.context, width, dtype=dtype, rng=rng)
        for table in (self.tokens, self.places):
            table.weight.data *= 0.1
        self.blocks = nn.ModuleList(Block(config, rng) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width, dtype=dtype)
        self.head = nn.Linear(width, config.vocabulary, dtype=dtype, rng=rng)

    def forward(self, ids: Value) -> Value:
        """ids (batch, time) -> logits (batch, time, vocabulary)"""
        x = self.tokens(ids) + self.places(ops.arange(ids.shape[1]))
        for block in self.blocks:
            x = checkpoint(block, x) if self.config.checkpoint else block(x)
        return self.head(self.norm(x))
