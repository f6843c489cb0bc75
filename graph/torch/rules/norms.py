"""Normalisations."""

from __future__ import annotations

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.ir.schemas import aten
from graph.torch.lower.table import rule


@rule(aten.layer_norm)
def layer_norm(
    x: Operand,
    normalized_shape: list[int],
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
) -> Value:
    return ops.layer_norm(x, weight, bias, eps, normalized_shape=normalized_shape)


@rule(aten.rms_norm)
def rms_norm(
    x: Operand, normalized_shape: list[int], weight: Operand | None, eps: float | None
) -> Value:
    return ops.rms_norm(x, weight, eps, normalized_shape=normalized_shape)


@rule(aten.native_layer_norm)
def native_layer_norm(
    x: Operand,
    normalized_shape: list[int],
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
) -> list[Value | None]:
    """A program that reads the statistics gets the decomposition."""
    return [layer_norm(x, normalized_shape, weight, bias, eps), None, None]


@rule(aten.group_norm)
def group_norm(
    x: Operand, num_groups: int, weight: Operand | None, bias: Operand | None, eps: float
) -> Value:
    return ops.group_norm(x, num_groups, weight, bias, eps)
