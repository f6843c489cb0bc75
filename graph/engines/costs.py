"""For the kernels whose time is set by arithmetic and not by memory: how much a launch does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graph.engines.tensor import Tensor


def _attention(products: int, q: Tensor, k: Tensor, causal: bool) -> float:
    """For so many matrix products, over the keys that an average query sees."""
    keys = k.shape[1] - (min(q.shape[1], k.shape[1]) / 2 if causal else 0)
    return 2 * products * q.size * keys


def _convolution(y: Tensor, weight: Tensor) -> float:
    return 2 * y.size * weight.size / weight.shape[0]


def _describe_matmul(outs: list[Tensor], a: Tensor, b: Tensor, **_: Any) -> str:
    layout = "".join("N" if t.strides[-1] == 1 else "T" for t in (a, b))
    return f"{'x'.join(map(str, outs[0].shape))}x{a.shape[-1]} {layout}"


# The functions in both tables take a launch's arguments by name.
FLOPS: dict[str, Callable[..., float]] = {
    "matmul": lambda outs, a, **_: 2 * outs[0].size * a.shape[-1],
    "matmul_accumulate": lambda c, a, **_: 2 * c.size * a.shape[-1],
    "attention": lambda q, k, causal, **_: _attention(2, q, k, causal),
    "attention_grad": lambda q, k, causal, **_: _attention(5, q, k, causal),
    "recurrence": lambda inputs, weight, **_: 2 * inputs.size * weight.shape[1],
    "recurrence_grad": lambda gates, weight, **_: 2 * gates.size * weight.shape[1],
    "conv2d": lambda y, weight, **_: _convolution(y, weight),
    "conv2d_dx": lambda g, weight, **_: _convolution(g, weight),
    "conv2d_dw": lambda g, dweight, **_: _convolution(g, dweight),
}
SIZE_DESCRIPTIONS: dict[str, Callable[..., str]] = {
    "matmul": _describe_matmul,
    "matmul_accumulate": lambda c, a, b: _describe_matmul([c], a, b),
}
