"""Reversing and repeating."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.tensor import Spec, Tensor
from graph.ops.common import axes_of

__all__ = ["flip"]


class Flip(Op):
    name = "flip"

    def __init__(self, axis: Any) -> None:
        self.axis = axis

    def infer(self, x: Tensor) -> Spec:
        axes_of(self.axis, x.shape)
        return x.spec

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        for axis in axes_of(self.axis, x.shape) if x.size else ():
            x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
        return x

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (self.forward(ctx, grad),)

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        return (apply(self, grad),)


def _flip_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 19)), -1)
    yield Sample(rng.normal(size=(3, 1, 5)), axis=(0, 1))
    yield Sample(rng.integers(-9, 9, (3, 5)))
    yield Sample(rng.normal(size=(0, 3)), 1)


@register(_flip_samples, lambda torch, x, axis=None: x.flip(axes_of(axis, x.shape)))
def flip(x: Any, axis: int | Sequence[int] | None = None) -> Value:
    """A view with these axes reversed, or all of them."""
    return apply(Flip(axis), x)
