"""The Walsh-Hadamard transform of the last axis."""

from __future__ import annotations

from collections.abc import Iterator
from math import sqrt
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.ops.arguments import check_float
from graph.ops.common import as_rows
from graph.ops.concatenation import stack

__all__ = ["hadamard"]


class Hadamard(Composite):
    name = "hadamard"
    floats = (0,)
    kernels = ("hadamard",)

    def __init__(self, scale: float | None) -> None:
        self.scale = scale

    def infer(self, x: Tensor) -> Spec:
        if x.ndim == 0 or x.shape[-1].bit_count() != 1:
            raise GraphError(f"the last axis of {x.shape} must be a power of two: pad it")
        return x.spec

    def _scale(self, n: int) -> float:
        return sqrt(1 / n) if self.scale is None else self.scale

    def define(self, ctx: Context, x: Operand) -> Value:
        y: Value = x
        for stage in range(x.shape[-1].bit_length() - 1):
            pairs = y.reshape(x.size >> (stage + 1), 2, 1 << stage)
            low, high = pairs[:, 0], pairs[:, 1]
            y = stack([low + high, low - high], 1)
        return y.reshape(x.shape) * self._scale(x.shape[-1])

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        rows = as_rows(ctx, x)
        out = ctx.empty(rows.shape, x.dtype)
        ctx.launch("hadamard", (out,), (rows,), (self._scale(x.shape[-1]),))
        return ctx.reshape(out, x.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (self.forward(ctx, grad),)  # the matrix is symmetric


def _hadamard_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 64)))
    yield Sample(rng.normal(size=(3, 3, 2)), scale=1.0)
    yield Sample(rng.normal(size=(5, 1)), 0.5)
    yield Sample(rng.normal(size=8))
    yield Sample(rng.normal(size=(0, 16)))


def _hadamard_twin(torch: Any, x: Any, scale: float | None = None) -> Any:
    matrix = x.new_ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    return x @ matrix * (len(matrix) ** -0.5 if scale is None else scale)


@register(_hadamard_samples, _hadamard_twin, tolerance="accumulating")
def hadamard(x: Any, scale: float | None = None) -> Value:
    """`x @ H * scale` for Sylvester's matrix H, in n log n steps. The last axis must be a power of
    two. The default scale, 1 / sqrt(n), makes the transform its own inverse."""
    return apply(Hadamard(None if scale is None else check_float(scale, "hadamard: scale")), x)
