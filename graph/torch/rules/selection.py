"""Ops whose every element is taken from one of their operands."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.table import rule
from graph.torch.rules.derivatives import WithDerivatives, gate
from graph.torch.rules.promotion import Scalar, binary, promoted
from graph.torch.versions import pytorch_is_at_least

_rule = partial(rule, scalars=("self", "other", "min", "max", "value"))
_unless_less, within = gate("maximum_gate", "a", "b"), gate("clip_gate", "x", "low", "high")
between = gate("hardtanh_gate", "x", "low", "high")


def _unless_greater(g: Value, a: Any, b: Any) -> Value:
    return _unless_less(g, b, a)


_MAXIMUM = WithDerivatives("maximum", ops.maximum, _unless_less, _unless_greater)
_MINIMUM = WithDerivatives("minimum", ops.minimum, _unless_greater, _unless_less)


def _fmax(a: Any, b: Any) -> Value:
    return ops.where((a >= b) | (b != b), a, b)


def _fmin(a: Any, b: Any) -> Value:
    return ops.where((a <= b) | (b != b), a, b)


def _clamps(both: Sequence[Any], low: Sequence[Any], high: Sequence[Any]) -> list[WithDerivatives]:
    """The ops with both bounds, with only the lower and with only the upper, from partials."""
    functions = ops.clip, ops.maximum, ops.minimum
    return [WithDerivatives("clip", f, *it) for f, it in zip(functions, (both, low, high))]


def _shared(g: Value, whole: Any, half: Any) -> Value:
    return ops.where(half, g / 2, ops.where(whole, g, 0))


# Up to PyTorch 2.13, an x that equals a bound gets the whole gradient.
_INCLUSIVE = _clamps(
    [
        within,
        lambda g, x, low, high: ops.where(ops.logical_and(x < low, low < high), g, 0),
        lambda g, x, low, high: ops.where(ops.logical_or(x > high, high < low), g, 0),
    ],
    [lambda g, x, low: within(g, x, low, inf), lambda g, x, low: ops.where(x < low, g, 0)],
    [lambda g, x, high: within(g, x, -inf, high), lambda g, x, high: ops.where(x > high, g, 0)],
)
# From 2.14 it gets none if the bound is a number, and half if the bound is a tensor.
_EXCLUSIVE = _clamps(
    [between],
    [lambda g, x, low: ops.where(x > low, g, 0)],
    [lambda g, x, high: ops.where(x < high, g, 0)],
)
_SHARING = _clamps(
    [
        lambda g, x, low, high: _shared(
            g, ~((x < low) | (x > high)), (low < high) & ((x == low) | (x == high))
        ),
        lambda g, x, low, high: _shared(g, (x < low) & (low <= high), (x == low) & (low < high)),
        lambda g, x, low, high: _shared(
            g, (high < low) | ((x > high) & (low <= high)), (x == high) & (low < high)
        ),
    ],
    [_unless_less, _unless_greater],
    [_unless_greater, _unless_less],
)

if pytorch_is_at_least(2, 14):
    _BY_NUMBERS, _BY_TENSORS = _EXCLUSIVE, _SHARING
    _FMAX: Any = WithDerivatives("fmax", _fmax, _unless_less, _unless_greater)
    _FMIN: Any = WithDerivatives("fmin", _fmin, _unless_greater, _unless_less)
else:
    _BY_NUMBERS, _BY_TENSORS, _FMAX, _FMIN = _INCLUSIVE, _INCLUSIVE, _fmax, _fmin

_rule(aten.maximum, aten.max.other, prims.maximum)(binary(_MAXIMUM))
_rule(aten.minimum, aten.min.other, prims.minimum)(binary(_MINIMUM))
_rule(aten.fmax, prims.fmax)(binary(_FMAX))
_rule(aten.fmin, prims.fmin)(binary(_FMIN))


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
def clamp(
    x: Operand,
    result: Var,
    lowering: Lowering,
    min: Scalar | None = None,
    max: Scalar | None = None,
) -> Value:
    takes_tensors = lowering.call.op.name().endswith(".Tensor")
    both, low, high = _BY_TENSORS if takes_tensors else _BY_NUMBERS
    op = low if max is None else high if min is None else both
    return op(*promoted(result.dtype, x, *[it for it in (min, max) if it is not None]))
