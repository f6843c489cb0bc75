"""Comparisons, logic, and ops that choose between their operands."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.errors import Unsupported
from graph.torch.program import Var
from graph.torch.rules.promotion import Scalar, binary, common_dtype, promoted
from graph.torch.table import aten, prims, rule

_rule = partial(rule, scalars=("self", "other", "min", "max", "value"))
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_COMPARISONS |= {"gt": "greater", "ge": "greater_equal"}


def _comparison(function: Callable[..., Value]) -> Callable[..., Value]:
    def compare(x: Scalar, other: Scalar, lowering: Any) -> Value:
        return function(*promoted(common_dtype(*lowering.call.args.values()), x, other))

    return compare


def _logical(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, other: function(x, other)


def _bitwise(function: Callable[..., Value]) -> Callable[..., Value]:
    def bitwise(x: Scalar, other: Scalar, result: Var) -> Value:
        if result.dtype != torch.bool:
            raise Unsupported("it takes only bools")
        return function(x, other)

    return bitwise


for _theirs, _ours in _COMPARISONS.items():
    _rule(getattr(aten, _theirs), getattr(prims, _theirs))(_comparison(getattr(ops, _ours)))
for _name in ("and", "or", "xor"):
    _function = getattr(ops, f"logical_{_name}")
    rule(getattr(aten, f"logical_{_name}"))(_logical(_function))
    _ops = [getattr(it, f"bitwise_{_name}") for it in (aten, prims)]
    rule(*_ops, getattr(aten, f"__{_name}__"))(_bitwise(_function))
rule(aten.logical_not)(ops.logical_not)
rule(aten.isnan)(ops.isnan)
rule(aten.isinf)(ops.isinf)
rule(aten.isfinite, prims.isfinite)(ops.isfinite)
_rule(aten.maximum, aten.max.other, prims.maximum)(binary(ops.maximum))
_rule(aten.minimum, aten.min.other, prims.minimum)(binary(ops.minimum))


@rule(aten.bitwise_not, prims.bitwise_not)
def bitwise_not(x: Operand, result: Var) -> Value:
    return ops.logical_not(x) if result.dtype == torch.bool else -1 - x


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
    return ops.clip(*promoted(result.dtype, x, min, max))
