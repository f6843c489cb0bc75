"""Tensors that are made from a shape. Small ones are folded to constants, and never come here."""

from __future__ import annotations

from typing import Any

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.operands import cast
from graph.torch.lower.table import rule
from graph.torch.rules.views import expanded
from graph.torch.tensors.dtypes import computed_in, held_as


def filled(value: Any, result: Var) -> Value:
    """A number, or a value that broadcasts, in every element. It takes the memory of one."""
    return expanded(cast(value, result.dtype), result.shape)


def replacing(operands: list[Operand], value: Value, result: Var) -> Value:
    """`value`, with a gradient of zero for the operands. With no gradient at all, an optimizer
    would skip them."""
    if result.requires_grad:
        value = ops.stop_gradient(value)
        for x in operands:
            value = ops.where(False, x, value)
    return value


@rule(
    *(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten._efficientzerotensor),
    *(aten.empty.memory_format, aten.empty_like, aten.new_empty, aten.new_empty_strided),
    *(aten.empty_strided, aten.empty_permuted, prims.empty_strided, prims.empty_permuted),
)
def zeros(
    _: Any,
    result: Var,
    size: Any = None,
    stride: Any = None,
    strides: Any = None,
    physical_layout: Any = None,
    requires_grad: bool = False,
) -> Value:
    """Memory that PyTorch would leave as it found it holds zeros, so that a step is repeatable."""
    return filled(0, result)


@rule(aten.ones.default, aten.ones_like, aten.new_ones)
def ones(_: Any, result: Var, size: Any = None) -> Value:
    return filled(1, result)


@rule(aten.full.default, aten.full_like, aten.new_full, scalars=("fill_value",))
def full(_: Any, fill_value: Any, result: Var, size: Any = None) -> Value:
    return filled(fill_value, result)


@rule(aten.fill, aten.zero, prims.fill, scalars=("value",))
def fill(x: Operand, result: Var, value: Any = 0) -> Value:
    new = filled(value, result)
    return ops.where(False, x, new) if result.requires_grad else new


@rule(aten.scalar_tensor, scalars=("s",))
def scalar_tensor(s: Any, result: Var) -> Value:
    return filled(s, result)


@rule(aten.arange.default)
def arange(_: Any, result: Var) -> Value:
    return ops.arange(result.size, dtype=held_as(computed_in(result.dtype)))


@rule(aten.arange.start, aten.arange.start_step)
def arange_from(start: float, end: float, result: Var, step: float = 1) -> Value:
    if not result.dtype.is_floating_point:
        return ops.arange(result.size) * int(step) + int(start)
    return ops.arange(result.size, dtype="float64") * step + start


@rule(prims.iota)
def iota(length: int, start: int, step: int, result: Var, requires_grad: bool) -> Value:
    return ops.arange(length) * step + start


@rule(aten.eye.default, aten.eye.m)
def eye(n: int, result: Var, m: int | None = None) -> Value:
    return ops.arange(n)[:, None] == ops.arange(result.shape[1])
