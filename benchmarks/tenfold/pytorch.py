"""The first call of `compile_step`, which traces, lowers, plans and runs."""

from collections.abc import Callable
from math import isqrt
from typing import Any

import torch
from sympy.core.cache import clear_cache
from torch import nn

from arena import Arena
from graph.torch import compile_step
from tenfold import Case, Cases, Run

Model = tuple[nn.Module, Callable[[Any], Any], Any]
"""What holds the parameters, the function of an input, and that input."""


def deep(layers: int) -> Model:
    blocks = [
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.ReLU(inplace=True))
        for _ in range(layers)
    ]
    model = nn.Sequential(*blocks)
    return model, model, torch.ones(8, 16)


def wide(count: int) -> Model:
    scales = nn.ParameterList(torch.ones(16) for _ in range(count))
    return scales, lambda x: torch.stack([x * it for it in scales]), torch.ones(8, 16)


def unrolled(length: int) -> Model:
    """A loop in Python, which writes each result into one tensor."""
    layer = nn.Linear(16, 16)

    def function(xs: Any) -> Any:
        h, ys = torch.zeros_like(xs[0]), torch.zeros_like(xs)
        for t in range(length):
            ys[t] = h = torch.tanh(layer(h) + xs[t])
        return ys

    return layer, function, torch.ones(length, 8, 16)


def attention(length: int) -> Model:
    layer = nn.Linear(16, 48)

    def function(x: Any) -> Any:
        return nn.functional.scaled_dot_product_attention(*layer(x).chunk(3, -1), is_causal=True)

    return layer, function, torch.ones(1, 1, length, 16)


def written_out_attention(elements: int) -> Model:
    """Its size is that of its mask, which is the square of its length. Lowering has to compute the
    mask once, to see that it is causal."""
    layer, length = nn.Linear(16, 48), isqrt(elements)

    def function(x: Any) -> Any:
        q, k, v = layer(x).chunk(3, -1)
        hidden = torch.ones(length, length, dtype=torch.bool).triu(1)
        return (q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    return layer, function, torch.ones(1, 1, length, 16)


def first_call(make_model: Callable[[int], Model]) -> Case:
    def make(_: Arena, size: int) -> Run:
        model, function, x = make_model(size)

        def run() -> int:
            clear_cache()  # or SymPy would remember all of the small size, and not of the large
            opt = torch.optim.AdamW(model.parameters())
            step = compile_step(lambda x: function(x).mean(), opt, fallback="error")
            step(x)
            return step.plan.peak_bytes

        return run

    return make


CASES: Cases = {
    "compile_step, deep": (first_call(deep), 10, "layers"),
    "compile_step, wide": (first_call(wide), 30, "parameters"),
    "compile_step, a loop in Python": (first_call(unrolled), 12, "iterations"),
    "compile_step, attention": (first_call(attention), 256, "tokens"),
    "compile_step, masked softmax": (first_call(written_out_attention), 800**2, "in its mask"),
}
