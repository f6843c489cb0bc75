"""Group norm: a layer norm of each group, between two reshapes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from graph.core.leaves import apply, as_value
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import widened
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.ops.arguments import check_int, check_nonnegative
from graph.ops.cast import round_once
from graph.ops.norm import LayerNorm
from graph.ops.view import Reshape

__all__ = ["group_norm"]


class _Regroup(Reshape):
    """A reshape that finds its sizes from the rank and shape of x, the last operand."""

    name = "group_norm"
    numbers = False


class _IntoGroups(_Regroup):
    def __init__(self, groups: int) -> None:
        self.groups = groups

    def infer(self, *operands: Tensor) -> Spec:
        (x,) = operands
        if x.ndim < 2 or x.shape[1] % self.groups:
            raise GraphError(
                f"x {x.shape} must be (batch, channels, ...), with channels a multiple of "
                f"{self.groups} groups"
            )
        return Spec((x.shape[0], self.groups, prod(x.shape[1:]) // self.groups), x.dtype)


class _NormOfGroups(LayerNorm):
    """Of bfloat16 it gives float32, so that a group norm rounds only after its weight and bias."""

    def stored_type(self, operands: Sequence[Any]) -> np.dtype:
        return widened(super().stored_type(operands))


class _OutOfGroups(_Regroup):
    def infer(self, *operands: Tensor) -> Spec:
        grouped, x = operands
        return Spec(x.shape, grouped.dtype)


class _AlongChannels(_Regroup):
    def infer(self, *operands: Tensor) -> Spec:
        vector, x = operands
        if vector.shape != x.shape[1:2]:
            raise GraphError(
                f"x has shape {x.shape}, so the weight and bias must have shape {x.shape[1:2]}, "
                f"not {vector.shape}"
            )
        return Spec((*vector.shape, *[1] * (x.ndim - 2)), vector.dtype)


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(2, 6, 3, 5)), 3, rng.normal(size=6), rng.normal(size=6))
    yield Sample(rng.normal(size=(3, 10)), 2, rng.normal(size=10), eps=0.1)
    yield Sample(rng.normal(size=(3, 3, 7)), 1, None, rng.normal(size=3))
    yield Sample(rng.normal(size=(0, 4, 3)), 2)


def _twin(
    torch: Any, x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    weight = x.new_ones(x.shape[1]) if weight is None else weight  # PyTorch's bias needs a weight
    return torch.nn.functional.group_norm(x, groups, weight, bias, eps)


@register(_samples, _twin, tolerance="accumulating")
def group_norm(
    x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    """Normalises each group of channels of `x` (batch, channels, ...), with all the axes after
    them. `weight` and `bias` have one value for each channel."""
    if check_int(num_groups, "group_norm: num_groups") < 1:
        raise GraphError(f"group_norm: num_groups must be at least 1, not {num_groups}")
    x = as_value(x, "group_norm")
    norm = _NormOfGroups(check_nonnegative(eps, "group_norm: eps"), None)
    groups = apply(norm, apply(_IntoGroups(int(num_groups)), x), None, None, optional=(1, 2))
    groups.name = "group_norm"
    y = apply(_OutOfGroups(), groups, x)
    if weight is not None:
        y = y * apply(_AlongChannels(), weight, x)
    if bias is not None:
        y = y + apply(_AlongChannels(), bias, x)
    return round_once("group_norm", y, x, weight, bias)
