"""Sums, products, quotients and powers of elements."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.operands import cast, constant_of, known
from graph.torch.lower.table import rule
from graph.torch.rules.promotion import Scalar, binary, is_number, promoted, scaled

_rule = partial(rule, scalars=("self", "other", "alpha", "value", "weight", "exponent"))


@_rule(aten.add, prims.add)
def add(x: Scalar, other: Scalar, result: Var, alpha: Scalar = 1) -> Any:
    return ops.add(*promoted(result.dtype, x, scaled(other, alpha, result.dtype)))


@_rule(aten.sub, aten.subtract, prims.sub)
def subtract(x: Scalar, other: Scalar, result: Var, alpha: Scalar = 1) -> Any:
    return ops.subtract(*promoted(result.dtype, x, scaled(other, alpha, result.dtype)))


@_rule(aten.rsub)
def subtract_from(x: Scalar, other: Scalar, result: Var, alpha: Scalar = 1) -> Any:
    return subtract(other, x, result, alpha)


@_rule(aten.mul, aten.multiply, prims.mul)
def multiply(x: Scalar, other: Scalar, result: Var) -> Any:
    return scaled(x, other, result.dtype)


@_rule(aten.div, aten.divide, aten.true_divide)
def divide(
    x: Scalar, other: Scalar, result: Var, lowering: Lowering, rounding_mode: Any = None
) -> Any:
    x, other = promoted(result.dtype, x, other)
    if rounding_mode is None:
        return x if is_number(other, 1) else ops.divide(x, other)
    if result.dtype.is_floating_point:
        return ops.floor_divide(x, other) if rounding_mode == "floor" else ops.trunc(x / other)
    _check_divisor(other, result, lowering)
    return ops.floor_divide(x if rounding_mode == "floor" else x - _fmod(x, other), other)


@_rule(aten.floor_divide)
def floor_divide(x: Scalar, other: Scalar, result: Var, lowering: Lowering) -> Any:
    return divide(x, other, result, lowering, "floor")


@_rule(prims.div)
def divide_as_c_does(x: Scalar, other: Scalar, result: Var, lowering: Lowering) -> Any:
    return divide(x, other, result, lowering, None if result.dtype.is_floating_point else "trunc")


@_rule(aten.remainder, prims.remainder)
def remainder(x: Scalar, other: Scalar, result: Var, lowering: Lowering) -> Value:
    x, other = promoted(result.dtype, x, other)
    _check_divisor(other, result, lowering)
    return ops.remainder(x, other)


@_rule(aten.fmod, prims.fmod)
def fmod(x: Scalar, other: Scalar, result: Var, lowering: Lowering) -> Value:
    x, other = promoted(result.dtype, x, other)
    _check_divisor(other, result, lowering)
    return _fmod(cast(x, result.dtype), cast(other, result.dtype))


def _fmod(x: Any, other: Any) -> Value:
    """The remainder that has the sign of `x`."""
    sign = ops.where(x < 0, -1, 1)
    return sign * ops.remainder(sign * x, abs(other))


def _check_divisor(divisor: Any, result: Var, lowering: Lowering) -> None:
    """Our kernels make an integer quotient by zero a zero, and PyTorch raises."""
    if result.dtype.is_floating_point or not result.size:
        return
    fixed = constant_of(divisor) if isinstance(divisor, Value) else torch.tensor(divisor)
    if fixed is None or not fixed.all():
        place = lowering.call.place
        lowering.checks.add(
            cast(divisor, torch.bool),
            lambda: RuntimeError(f"ZeroDivisionError: an integer is divided by zero at {place}"),
        )


@_rule(aten.pow)
def power(x: Any, exponent: Scalar, result: Var) -> Any:
    x, exponent = promoted(result.dtype, x, exponent)
    if isinstance(x, Operand) and (isinstance(exponent, Operand) or exponent == 0):
        x = cast(x, result.dtype)
        x = ops.where(exponent == 0, ops.stop_gradient(x), x)  # not even NaN flows back from x ** 0
    return x if is_number(exponent, 1) else ops.power(x, exponent)


@_rule(prims.pow)
def prims_power(x: Scalar, other: Scalar, result: Var) -> Any:
    return power(x, other, result)


@_rule(aten.addcmul)
def addcmul(x: Operand, tensor1: Operand, tensor2: Operand, value: Scalar, result: Var) -> Any:
    return add(x, multiply(scaled(tensor1, value, result.dtype), tensor2, result), result)


@_rule(aten.addcdiv)
def addcdiv(x: Operand, tensor1: Operand, tensor2: Operand, value: Scalar, result: Var) -> Any:
    top, bottom = promoted(result.dtype, scaled(tensor1, value, result.dtype), tensor2)
    return add(x, known(top / bottom), result)


@_rule(aten.lerp)
def lerp(x: Operand, end: Operand, weight: Scalar, result: Var) -> Any:
    """It starts from the nearer end, so that a weight of one gives exactly `end`."""
    x, end = cast(x, result.dtype), cast(end, result.dtype)
    if not isinstance(weight, Operand):
        return x + weight * (end - x) if abs(weight) < 0.5 else end + (weight - 1) * (end - x)
    weight = cast(weight, result.dtype)
    near = abs(weight) < 0.5
    return ops.where(near, x, end) + ops.where(near, weight, weight - 1) * (end - x)


_rule(aten.atan2, aten.arctan2, prims.atan2)(binary(ops.arctan2))
_rule(aten.hypot, prims.hypot)(binary(ops.hypot))
