"""Ops whose every element is taken from one of their operands."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Any

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.table import rule
from graph.torch.rules.derivatives import WithDerivatives, gate
from graph.torch.rules.promotion import Scalar, binary, promoted

_rule = partial(rule, scalars=("self", "other", "min", "max", "value"))
_unless_less, within = gate("maximum_gate", "a", "b"), gate("clip_gate", "x", "low", "high")


def _unless_greater(g: Value, a: Any, b: Any) -> Value:
    return _unless_less(g, b, a)


_MAXIMUM = WithDerivatives("maximum", ops.maximum, _unless_less, _unless_greater)
_MINIMUM = WithDerivatives("minimum", ops.minimum, _unless_greater, _unless_less)
_CLAMP = WithDerivatives(
    "clip",
    ops.clip,
    within,
    lambda g, x, low, high: ops.where(ops.logical_and(x < low, low < high), g, 0),
    lambda g, x, low, high: ops.where(ops.logical_or(x > high, high < low), g, 0),
)
_CLAMP_MIN = WithDerivatives(
    "clip",
    ops.maximum,
    lambda g, x, low: within(g, x, low, inf),
    lambda g, x, low: ops.where(x < low, g, 0),
)
_CLAMP_MAX = WithDerivatives(
    "clip",
    ops.minimum,
    lambda g, x, high: within(g, x, -inf, high),
    lambda g, x, high: ops.where(x > high, g, 0),
)

_rule(aten.maximum, aten.max.other, prims.maximum)(binary(_MAXIMUM))
_rule(aten.minimum, aten.min.other, prims.minimum)(binary(_MINIMUM))
_rule(aten.fmax, prims.fmax)(binary(lambda a, b: ops.where((a >= b) | (b != b), a, b)))
_rule(aten.fmin, prims.fmin)(binary(lambda a, b: ops.where((a <= b) | (b != b), a, b)))


@_rule(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(condition: Operand, self: Scalar, other: Scalar, result: Var) -> Value:
    return ops.where(condition, *promoted(result.dtype, self, other))


@rule(prims.where)
def prims_where(pred: Operand, a: Scalar, b: Scalar, result: Var) -> Value:
    return where(pred, a, b, result)


@_rule(aten.masked_fill)
def masked_fill(x: Operand, mask: Operand, value: Scalar, result: Var) -> Value:
    return where(mask, value, x, result)


@_rule(aten.clamp, aten.clip, aten.clamp_min, aten.clamp_max)
def clamp(x: Operand, result: Var, min: Scalar | None = None, max: Scalar | None = None) -> Value:
    op = _CLAMP_MIN if max is None else _CLAMP_MAX if min is None else _CLAMP
    return op(*promoted(result.dtype, x, *[it for it in (min, max) if it is not None]))
