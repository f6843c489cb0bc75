"""Functions of one element, and casts."""

from __future__ import annotations

from math import pi
from typing import Any

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.dtypes import is_float
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.operands import cast, known
from graph.torch.lower.table import rule
from graph.torch.rules.derivatives import WithDerivatives, gate
from graph.torch.rules.logic import signbit
from graph.torch.rules.promotion import Scalar, unary

_SAME_NAME = (
    *("reciprocal", "square", "sqrt", "rsqrt", "cbrt", "floor", "ceil", "trunc"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf"),
    *("sin", "cos", "tan", "sinh", "cosh"),
)
_INVERSES = {f"a{it}": f"arc{it}" for it in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}

for _theirs, _ours in {**{it: it for it in _SAME_NAME}, **_INVERSES, "neg": "negative"}.items():
    _ops = [getattr(it, _theirs) for it in (aten, prims) if hasattr(it, _theirs)]
    rule(*_ops)(unary(getattr(ops, _ours)))


@rule(aten.sign, aten.sgn, prims.sign)
def sign(x: Operand) -> Value:
    """In PyTorch the sign of NaN is zero."""
    return ops.where(ops.isnan(x), 0, ops.sign(x)) if is_float(x.dtype) else ops.sign(x)


absolute = WithDerivatives("abs", ops.abs, gate("abs_gate", "x"))
rule(aten.abs, prims.abs)(unary(absolute))


@rule(aten.copysign, scalars=("other",))
def copysign(x: Operand, other: Scalar, result: Var) -> Value:
    return absolute(cast(x, result.dtype)) * ops.where(signbit(known(other)), -1, 1)


@rule(aten.angle)
def angle(x: Operand, result: Var) -> Value:
    x = cast(ops.stop_gradient(x), result.dtype)
    return ops.where(ops.isnan(x), x, cast(x < 0, result.dtype) * pi)


@rule(aten.round, prims.round)
def round_(x: Operand, decimals: int = 0) -> Value:
    return ops.round(x, decimals)


@rule(aten.frac)
def frac(x: Operand) -> Value:
    return x - ops.trunc(x)


@rule(aten.to, aten._to_copy, aten.type_as, prims.convert_element_type)
def convert(x: Operand, result: Var, other: Any = None, copy: bool = False) -> Value:
    return cast(x, result.dtype)


@rule(aten.clone, aten.contiguous, aten.positive, prims.clone)
def same(x: Operand) -> Value:
    """Nothing writes to a value, so it is its own copy."""
    return x


@rule(aten.copy)
def copy(x: Operand, src: Any, result: Var) -> Value:
    src = cast(src, result.dtype)
    if src.ndim > x.ndim:
        src = cast(src.reshape(src.shape[src.ndim - x.ndim :]), result.dtype)
    return src if src.shape == x.shape else ops.broadcast_to(src, x.shape)
