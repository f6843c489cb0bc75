"""Normalisations."""

from __future__ import annotations

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.table import aten, rule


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
