"""Sorts, and the elements that are picked by their order. Each gradient goes to one index."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.operands import known
from graph.torch.program import Var
from graph.torch.table import aten, rule


def with_an_axis(x: Operand) -> Operand:
    """PyTorch lets dim be 0 or -1 for a tensor with no axes."""
    return x if x.ndim else known(x.reshape(1))


def picked(x: Operand, indices: Value, dim: int, result: Var) -> list[Value]:
    """The values at these indices along `dim`, and the indices, both in the result's shape."""
    indices = known(indices)
    found = [ops.take_along_axis(x, indices, dim), indices]
    return found if indices.shape == result.shape else [it.reshape(result.shape) for it in found]


def _position(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, dim, keepdim: function(x, dim if x.ndim else None, keepdim)


def _extreme(function: Callable[..., Value]) -> Callable[..., list[Value]]:
    def extreme(x: Operand, dim: int, keepdim: bool, result: Var) -> list[Value]:
        x = with_an_axis(x)
        return picked(x, function(x, dim, keepdims=True), dim, result)

    return extreme


rule(aten.argmax)(_position(ops.argmax))
rule(aten.argmin)(_position(ops.argmin))
rule(aten.max.dim)(_extreme(ops.argmax))
rule(aten.min.dim)(_extreme(ops.argmin))


@rule(aten.sort)
def sort(x: Operand, dim: int, descending: bool, result: Var, stable: Any = None) -> list[Value]:
    x = with_an_axis(x)
    return picked(x, ops.argsort(x, dim, descending), dim, result)


@rule(aten.topk)
def topk(x: Operand, k: int, dim: int, largest: bool, sorted: bool, result: Var) -> list[Value]:
    x = with_an_axis(x)
    return picked(x, ops.topk(x, k, dim, largest).indices, dim, result)
