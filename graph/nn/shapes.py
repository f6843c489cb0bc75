"""Layers that only change a shape, and the reshape that serves inputs of any rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from graph import ops
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.nn.module import Module
from graph.ops.arguments import check_int
from graph.ops.common import axis_of
from graph.ops.view import Reshape


class _ReshapeBy(Reshape):
    numbers = False

    def __init__(self, rule: Callable[..., Shape]) -> None:
        self.rule = rule

    def infer(self, *operands: Tensor) -> Spec:
        return super().infer(operands[0], *self.rule(*[x.shape for x in operands]))


def reshape_by(rule: Callable[..., Shape], x: Any, *others: Any) -> Value:
    """`x` in the shape that `rule` gives, once they are known, for the shapes of `x` and `others`.
    The rule may raise GraphError."""
    return apply(_ReshapeBy(rule), x, *others)


class Identity(Module):
    """Takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, x: Any) -> Any:
        return x


@dataclass(eq=False)
class Flatten(Module):
    start_dim: int = 1
    end_dim: int = -1

    def forward(self, x: Any) -> Value:
        return ops.flatten(x, self.start_dim, self.end_dim)


def _unflattened(dim: int, sizes: Shape, shape: Shape) -> Shape:
    axis, known = axis_of(dim, shape), prod(size for size in sizes if size != -1)
    found = [shape[axis] // known if size == -1 and known else size for size in sizes]
    if sizes.count(-1) > 1 or prod(found) != shape[axis]:
        raise GraphError(f"cannot split axis {dim} of shape {shape} into {sizes}")
    return (*shape[:axis], *found, *shape[axis + 1 :])


@dataclass(eq=False)
class Unflatten(Module):
    dim: int
    unflattened_size: Any

    def forward(self, x: Any) -> Value:
        sizes = tuple(check_int(size, "Unflatten: a size") for size in self.unflattened_size)
        return reshape_by(partial(_unflattened, check_int(self.dim, "Unflatten: dim"), sizes), x)


@dataclass(eq=False)
class Upsample(Module):
    size: Any = None
    scale_factor: Any = None
    mode: str = "nearest"
    align_corners: bool | None = None

    def forward(self, x: Any) -> Value:
        return ops.interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)
