"""Sorts, and the elements that are picked by their order."""

from __future__ import annotations

from collections.abc import Callable
from math import nan
from typing import Any

from graph import ops
from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.tensor import Spec, Tensor
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.operands import known
from graph.torch.lower.table import rule
from graph.torch.rules.views import with_an_axis


class _SharedByTies(Composite):
    """Its second operand, which is one element of the first. All that equal it share its gradient,
    and here NaN equals NaN."""

    name = "ties"

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, x: Tensor, chosen: Tensor) -> Spec:
        return chosen.spec

    def define(self, ctx: Context, x: Operand, chosen: Operand) -> Value:
        return chosen

    def vjp(self, ctx: Context, grad: Operand, x: Operand, chosen: Operand) -> list[Value | None]:
        ties = ops.where(ops.isnan(chosen), ops.isnan(x), x == chosen)
        return [ops.where(ties, grad / ties.sum(), 0), None]


def _shared_by_ties(x: Operand, chosen: Value) -> Value:
    return apply(_SharedByTies(), x, ops.stop_gradient(chosen))


def picked(x: Operand, indices: Value, dim: int, result: Var) -> list[Value]:
    """The values at these indices along `dim`, and the indices, both in the result's shape."""
    indices = known(indices)
    found = [ops.take_along_axis(x, indices, dim), indices]
    return found if indices.shape == result.shape else [it.reshape(result.shape) for it in found]


def _whole(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x: _shared_by_ties(x, function(x))


def _position(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, dim, keepdim: function(x, dim if x.ndim else None, keepdim)


def _extreme(function: Callable[..., Value]) -> Callable[..., list[Value]]:
    def extreme(x: Operand, dim: int, keepdim: bool, result: Var) -> list[Value]:
        x = with_an_axis(x)
        return picked(x, function(x, dim, keepdims=True), dim, result)

    return extreme


rule(aten.argmax)(_position(ops.argmax))
rule(aten.argmin)(_position(ops.argmin))
rule(aten.max.default)(_whole(ops.max))
rule(aten.min.default)(_whole(ops.min))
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


@rule(aten.kthvalue)
def kthvalue(x: Operand, k: int, dim: int, keepdim: bool, result: Var) -> list[Value]:
    x = with_an_axis(x)
    return picked(x, ops.take(ops.argsort(x, dim), [k - 1], dim), dim, result)


def _middle(x: Operand, dim: int, skips_nan: bool) -> Value:
    """The index of the lower median, or else of the first NaN. A sort puts those last."""
    count, n = ops.logical_not(ops.isnan(x)).sum(dim, keepdims=True), x.shape[dim]
    rank = (
        ops.maximum(count - 1, 0) // 2 if skips_nan else ops.where(count < n, count, (n - 1) // 2)
    )
    return ops.take_along_axis(ops.argsort(x, dim), rank, dim)


def _median(skips_nan: bool) -> Callable[..., Any]:
    def median(x: Operand, result: Var, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is not None:
            x = with_an_axis(x)
            return picked(x, _middle(x, dim, skips_nan), dim, result)
        if not x.size:
            return x.sum() + nan
        flat = known(x.reshape(-1))
        return _shared_by_ties(x, picked(flat, _middle(flat, 0, skips_nan), 0, result)[0])

    return median


rule(aten.median)(_median(skips_nan=False))
rule(aten.nanmedian)(_median(skips_nan=True))
