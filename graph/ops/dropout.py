"""Dropout. It saves no mask: backward draws the same one again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import INT64
from graph.engines.numpy.kernels.dropout import factors
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_nonnegative

__all__ = ["dropout"]

DRAWS = 2**24


class RandomBits(Op):
    """Integers below 2**24, which depend on the step's key, the node's stream and their index."""

    name = "random_bits"
    differentiable, random = False, True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def infer(self) -> Spec:
        return Spec(self.shape, INT64)

    def forward(self, ctx: Context) -> Tensor:
        out = ctx.output()
        ctx.launch("random_bits", (out,), (ctx.key,), (ctx.stream,))
        return out


class Dropout(Composite):
    name = "dropout"
    floats, narrow = (0,), True
    kernels = ("dropout",)

    def __init__(self, p: float) -> None:
        self.p = check_nonnegative(p, "dropout: p", most=1)
        self.random = self.p > 0

    def infer(self, x: Tensor) -> Spec:
        return x.spec

    def define(self, ctx: Context, x: Operand) -> Value:
        if not self.random or ctx.key is None:
            return x
        kept = apply(RandomBits(x.shape)) >= int(self.p * DRAWS + 0.5)
        return x * (kept.astype(x.dtype) * (1 / (1 - self.p) if self.p < 1 else 0.0))

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if not self.random or ctx.key is None:
            return x
        x, y = ctx.contiguous(x), ctx.output()
        ctx.launch("dropout", (y,), (x, ctx.key), (self.p, ctx.stream))
        return y

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (self.forward(ctx, grad),)


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 19)), 0.3)
    yield Sample(rng.normal(size=5), 0.0)
    yield Sample(rng.normal(size=5), 1.0)
    yield Sample(rng.normal(size=(0, 3)), 0.5)


def torch_dropout(torch: Any, x: Any, p: float) -> Any:
    """Dropout in PyTorch, with the mask of the first random node in the first step from seed 0."""
    return x * torch.from_numpy(factors(tuple(x.shape), np.array([0, 0]), p, 0)).to(x)


@register(_samples, torch_dropout, differs="The mask comes from a generator of our own.")
def dropout(x: Any, p: float = 0.5) -> Value:
    """While the graph is training, zeroes each element with probability `p` and divides the others
    by 1 - p. The mask follows from the builder's seed, the node and the step."""
    return apply(Dropout(p), x)
