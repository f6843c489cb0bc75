"""Fixed workloads for invariance: selected log-probabilities, and a whole small GPT."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graph import ops
from graph.builder import Builder
from graph.core.parameter import Parameter
from graph.core.value import Value
from graph.engines.dtypes import bfloat16
from graph.executor import Graph
from graph.verify.callables import BatchFunction, graph_function
from graph.verify.layouts import Batch
from graph.verify.run_sample import Arrays

LENGTHS = (13, 1, 19, 8)  # not multiples of a vector, a tile or a chunk
VOCABULARY, WIDTH, HEADS, LAYERS = 257, 48, 4, 2


class Model(NamedTuple):
    build: Callable[[Builder, str], BatchFunction]
    """The function on an engine, in a dtype. Its weights are the same in all."""
    chunks: bool


def tokens(dtype: str, seed: int) -> list[Arrays]:
    rng = np.random.default_rng(seed)
    return [
        {
            "ids": rng.integers(0, VOCABULARY, n),
            "targets": rng.integers(0, VOCABULARY, n),
            "hidden": rng.normal(size=(n, WIDTH)).astype(dtype),
            "upstream": rng.normal(size=n).astype(dtype),
        }
        for n in LENGTHS
    ]


def _weights(dtype: str, trainable: bool = False) -> Callable[..., Parameter]:
    rng = np.random.default_rng(0)

    def weight(*shape: int, mean: float = 0.0) -> Parameter:
        drawn = rng.normal(mean, shape[-1] ** -0.5, shape).astype(bfloat16())  # so exact in all
        return Parameter(drawn.astype(dtype), requires_grad=trainable)

    return weight


def _log_probabilities(b: Builder, dtype: str) -> BatchFunction:
    hidden = b.input("hidden", requires_grad=True)
    logits = ops.linear(hidden, _weights(dtype)(VOCABULARY, WIDTH))
    g = b.build(ops.selected_log_prob(logits, b.input("targets")), logits)
    return graph_function(g, input_gradients=True)


def _gpt(b: Builder, dtype: str, cached: bool, trainable: bool = False) -> list[Value]:
    """Log-probabilities and logits; then, if `cached`, each layer's keys and values so far.
    `hidden` is added to the embeddings, to give the input a gradient."""
    weight = _weights(dtype, trainable)
    table, positions, mask = weight(VOCABULARY, WIDTH), b.input("positions"), b.input("mask")
    x = ops.embedding(b.input("ids"), table) + b.input("hidden", requires_grad=not cached)
    cache = []
    for layer in range(LAYERS):
        normed = ops.layer_norm(x, weight(WIDTH, mean=1), weight(WIDTH))
        q, k, v = ops.split(ops.linear(normed, weight(3 * WIDTH, WIDTH), weight(3 * WIDTH)), 3, -1)
        q, k = (ops.rotary_embedding(part, positions, HEADS) for part in (q, k))
        if cached:
            k = ops.concatenate([b.input(f"cache{2 * layer}"), k], 1)
            v = ops.concatenate([b.input(f"cache{2 * layer + 1}"), v], 1)
            cache += [k, v]
        attended = ops.attention(q, k, v, HEADS, causal=True, mask=mask)
        x = x + ops.linear(attended, weight(WIDTH, WIDTH))
        wide = ops.linear(ops.rms_norm(x, weight(WIDTH, mean=1), 1e-5), weight(4 * WIDTH, WIDTH))
        x = x + ops.linear(ops.gelu(wide), weight(WIDTH, 4 * WIDTH), weight(WIDTH))
    logits = ops.linear(ops.layer_norm(x, weight(WIDTH, mean=1), weight(WIDTH)), table)
    return [ops.selected_log_prob(logits, b.input("targets")), logits, *cache]


def _gpt_with_cache(b: Builder, dtype: str) -> BatchFunction:
    g = b.build(_gpt(b, dtype, cached=True))

    def function(batch: Batch) -> Arrays:
        empty = np.zeros((len(batch.samples), 0, WIDTH), dtype)
        feeds: dict[str, Any] = {name: batch[name] for name in ("ids", "targets", "hidden")}
        feeds |= {f"cache{i}": batch.cache.get(i, empty) for i in range(2 * LAYERS)}
        log_prob, logits, *cache = g.forward(positions=batch.positions, mask=batch.mask, **feeds)
        batch.cache.update(enumerate(cache))
        return {"log_prob": log_prob, "logits": logits}

    return function


def _gpt_gradients(b: Builder, dtype: str) -> BatchFunction:
    return graph_function(b.build(_gpt(b, dtype, cached=False)), input_gradients=True)


def gpt_loss(b: Builder, dtype: str) -> Graph:
    """A weighted sum of log-probabilities, and the logits. All the weights want gradients."""
    log_prob, logits = _gpt(b, dtype, cached=False, trainable=True)
    return b.build(-(log_prob * abs(b.input("upstream"))).mean(), logits)


MODELS = {
    "log_probabilities": Model(_log_probabilities, chunks=True),
    "gpt": Model(_gpt_with_cache, chunks=True),
    "gpt_gradients": Model(_gpt_gradients, chunks=False),
}
