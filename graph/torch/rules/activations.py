"""Activation functions, and softmax."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf

from graph import ops
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.ops.elementwise import Elementwise
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.operands import cast
from graph.torch.lower.table import rule
from graph.torch.rules.derivatives import WithDerivatives, gate
from graph.torch.rules.promotion import Scalar, promoted, unary
from graph.torch.rules.selection import between, within

# As in derivatives.py, no NaN gets through a branch that is not taken.
_RELU = Elementwise("relu", x="where(y, g, 0)")
# PyTorch takes this gradient from the result, which is cheaper and less exact than our own.
_TANH = Elementwise("tanh", x=("tanh_grad_from_y(g, y)", lambda g, y: g * (1 - y * y)))
_LEAKY_RELU = WithDerivatives("leaky_relu", ops.leaky_relu, gate("leaky_relu_gate", "x", "slope"))
_HARDTANH = WithDerivatives("hardtanh", ops.clip, between)
_HARDSIGMOID = WithDerivatives(
    "hardsigmoid", ops.hardsigmoid, lambda g, x: between(g / 6, x, -3, 3)
)
_HARDSWISH = WithDerivatives(
    "hardswish",
    ops.hardswish,
    lambda g, x: between(g * x / 3 + g / 2, x, -3, 3) + within(g, x, 3, inf),
)

for _name in ("sigmoid", "silu", "selu", "mish"):
    rule(getattr(aten, _name))(unary(getattr(ops, _name)))
rule(aten.log_sigmoid)(unary(ops.logsigmoid))
rule(aten.relu)(unary(partial(apply, _RELU)))
rule(aten.tanh, prims.tanh)(unary(partial(apply, _TANH)))
rule(aten.relu6)(unary(lambda x: _HARDTANH(x, 0, 6)))
rule(aten.hardsigmoid)(unary(_HARDSIGMOID))
rule(aten.hardswish)(unary(_HARDSWISH))


@rule(aten.gelu)
def gelu(x: Operand, approximate: str) -> Value:
    return ops.gelu(x, approximate)


@rule(aten.leaky_relu)
def leaky_relu(x: Operand, negative_slope: float) -> Value:
    return _LEAKY_RELU(x, negative_slope)


@rule(aten.softplus)
def softplus(x: Operand, beta: float, threshold: float) -> Value:
    return ops.softplus(x, beta, threshold)


@rule(aten.elu)
def elu(x: Operand, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale == 1:
        y = ops.elu(x, alpha)
    else:
        y = ops.where(x > 0, x, alpha * ops.expm1(ops.where(x > 0, 0, x) * input_scale))
    return y if scale == 1 else y * scale


@rule(aten.celu)
def celu(x: Operand, alpha: float) -> Value:
    return elu(x, alpha, 1, 1 / alpha)


@rule(aten.hardtanh)
def hardtanh(x: Operand, min_val: float, max_val: float, result: Var) -> Value:
    return _HARDTANH(*promoted(result.dtype, x, min_val, max_val))


@rule(aten.softshrink)
def softshrink(x: Operand, lambd: float) -> Value:
    return ops.where(abs(x) <= lambd, 0, x - ops.sign(x) * lambd)


@rule(aten.threshold, scalars=("threshold", "value"))
def threshold(x: Operand, threshold: Scalar, value: Scalar, result: Var) -> Value:
    x, threshold, value = promoted(result.dtype, x, threshold, value)
    return ops.where(x <= threshold, value, x)


def _softmax(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def along(x: Operand, dim: int, result: Var) -> Value:
        x = cast(x, result.dtype)
        return function(x, dim) if x.ndim else function(x.reshape(1), 0).reshape(())

    return along


def _safe_softmax(x: Value, dim: int) -> Value:
    """A row that is all -inf gives zeros."""
    hidden = (x == -inf).all(dim, keepdims=True)
    return ops.where(hidden, 0, ops.softmax(ops.where(hidden, 0, x), dim))


rule(aten.softmax.int, aten.special_softmax)(_softmax(ops.softmax))
rule(aten.log_softmax.int, aten.special_log_softmax)(_softmax(ops.log_softmax))
rule(aten._safe_softmax)(_softmax(_safe_softmax))


@rule(aten._softmax)
def softmax(x: Operand, dim: int, half_to_float: bool, result: Var) -> Value:
    return _softmax(ops.softmax)(x, dim, result)


@rule(aten._log_softmax)
def log_softmax(x: Operand, dim: int, half_to_float: bool, result: Var) -> Value:
    return _softmax(ops.log_softmax)(x, dim, result)
