"""Short training runs of three small models, from the library's own initial weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from graph import nn, ops, optim
from graph.builder import Builder
from graph.core.value import Value
from graph.verify.bits.operands import Maker

STEPS, BATCH, LENGTH, CLASSES, WIDTH, HEADS = 3, 3, 19, 37, 24, 2


class GPT(nn.Module):
    def __init__(self, dtype: str) -> None:
        super().__init__()
        self.tokens = nn.Embedding(CLASSES, WIDTH, dtype=dtype, rng=1)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, dtype=dtype), nn.RMSNorm(WIDTH, dtype=dtype)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, dtype=dtype, rng=2)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, dtype=dtype, rng=3)
        self.down = nn.Linear(4 * WIDTH, WIDTH, dtype=dtype, rng=4)

    def forward(self, ids: Value) -> Value:
        x = self.tokens(ids)
        q, k, v = ops.split(self.qkv(self.norm1(x)), 3, -1)
        q, k = (ops.rotary_embedding(it, ops.arange(LENGTH), HEADS) for it in (q, k))
        x = x + ops.attention(q, k, v, HEADS, causal=True, dropout_p=0.1)
        x = x + ops.dropout(self.down(ops.gelu(self.up(self.norm2(x)))), 0.1)
        return ops.linear(x, self.tokens.weight)


class ResNet(nn.Module):
    def __init__(self, dtype: str) -> None:
        super().__init__()

        def convolution(channels: int, seed: int) -> nn.Module:
            layer = nn.Conv2d(channels, WIDTH, 3, padding=1, dtype=dtype, rng=seed)
            return nn.Sequential(layer, nn.BatchNorm2d(WIDTH, dtype=dtype))

        self.stem = nn.Sequential(convolution(3, 1), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(convolution(WIDTH, 2), nn.ReLU(), convolution(WIDTH, 3))
        head = nn.Linear(WIDTH, CLASSES, dtype=dtype, rng=4)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), head)

    def forward(self, images: Value) -> Value:
        x = self.stem(images)
        return self.head(ops.relu(x + self.block(x)))


class LSTM(nn.Module):
    def __init__(self, dtype: str) -> None:
        super().__init__()
        self.tokens = nn.Embedding(CLASSES, WIDTH, dtype=dtype, rng=1)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=0.1, dtype=dtype, rng=2)
        self.head = nn.Linear(WIDTH, CLASSES, dtype=dtype, rng=3)

    def forward(self, ids: Value) -> Value:
        return self.head(self.lstm(self.tokens(ids))[0])


def _text(m: Maker) -> tuple[np.ndarray, np.ndarray]:
    ids = m.integers(0, CLASSES, BATCH, LENGTH + 1)
    return ids[:, :-1], ids[:, 1:]


def _images(m: Maker) -> tuple[np.ndarray, np.ndarray]:
    return m.normal(BATCH, 3, 10, 10), m.integers(0, CLASSES, BATCH)


def _adamw(parameters: Any) -> optim.Optimizer:
    return optim.AdamW(parameters, lr=0.01, max_grad_norm=0.1)


def _sgd(parameters: Any) -> optim.Optimizer:
    return optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01, max_grad_norm=0.1)


class Run(NamedTuple):
    model: Callable[[str], nn.Module]
    batch: Callable[[Maker], tuple[np.ndarray, np.ndarray]]
    optimizer: Callable[[Any], optim.Optimizer]
    dtypes: tuple[str, ...] = ("float32", "float64")


RUNS = {
    "GPT": Run(GPT, _text, _adamw, ("float32", "float64", "bfloat16")),
    "ResNet": Run(ResNet, _images, _sgd),
    "LSTM": Run(LSTM, _text, _adamw),
}


def train(run: Run, dtype: str, b: Builder) -> Iterator[tuple[str, np.ndarray]]:
    """The "initial weights", and then the losses and the last weights of its "training"."""
    model, m = run.model(dtype), Maker(dtype)
    yield from (("initial weights", it) for it in model.state_dict().values())
    logits = ops.reshape(model(b.input("x")), (-1, CLASSES))
    g = b.build(ops.cross_entropy(logits, ops.reshape(b.input("y"), (-1,))))
    step = g.compile(run.optimizer(g.parameters()))
    for _ in range(STEPS):
        x, y = run.batch(m)
        yield "training", step(x=x, y=y)
    yield from (("training", it) for it in model.state_dict().values())
