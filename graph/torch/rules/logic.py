"""Comparisons, logic, and the bits of integers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.dtypes import is_float
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.operands import cast
from graph.torch.lower.table import rule
from graph.torch.rules.promotion import Scalar, common_dtype, promoted

_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_COMPARISONS |= {"gt": "greater", "ge": "greater_equal"}
# With the bits that a and b share, the two other operators are sums.
_FROM_SHARED_BITS = {
    "and": lambda a, b, shared: shared,
    "or": lambda a, b, shared: a + b - shared,
    "xor": lambda a, b, shared: a + b - 2 * shared,
}


def _comparison(function: Callable[..., Value]) -> Callable[..., Value]:
    def compare(x: Scalar, other: Scalar, lowering: Lowering) -> Value:
        dtype = common_dtype(*lowering.call.args.values())
        if dtype == torch.bfloat16:  # our kernels would compare an integer or a float unrounded
            return function(cast(x, dtype), cast(other, dtype))
        return function(*promoted(dtype, x, other))

    return compare


def _logical(name: str) -> Callable[..., Value]:
    return lambda x, other: getattr(ops, f"logical_{name}")(x, other)


def _bitwise(name: str) -> Callable[..., Value]:
    def bitwise(x: Scalar, other: Scalar, result: Var) -> Value:
        if result.dtype == torch.bool:
            return _logical(name)(x, other)
        a, b = cast(x, result.dtype), cast(other, result.dtype)
        return _FROM_SHARED_BITS[name](a, b, _shared_bits(a, b, result.dtype))

    return bitwise


def _shared_bits(a: Operand, b: Operand, dtype: torch.dtype) -> Value:
    """`a & b`. No kernel has it, so each pair of bytes is looked up in a table."""
    table, places = np.bitwise_and.outer(*[np.arange(256)] * 2), 256 ** np.arange(dtype.itemsize)
    rows, columns = [it.unsqueeze(-1) // places % 256 for it in (a, b)]
    return (ops.take(table.ravel(), rows * 256 + columns) * places).sum(-1)


for _theirs, _ours in _COMPARISONS.items():
    _ops = getattr(aten, _theirs), getattr(prims, _theirs)
    rule(*_ops, scalars=("other",))(_comparison(getattr(ops, _ours)))
for _name in _FROM_SHARED_BITS:
    rule(getattr(aten, f"logical_{_name}"))(_logical(_name))
    _ops = getattr(aten, f"bitwise_{_name}"), getattr(prims, f"bitwise_{_name}")
    rule(*_ops, getattr(aten, f"__{_name}__"))(_bitwise(_name))
rule(aten.logical_not)(ops.logical_not)
rule(aten.isnan)(ops.isnan)
rule(aten.isinf)(ops.isinf)
rule(aten.isfinite, prims.isfinite)(ops.isfinite)


@rule(aten.signbit, prims.signbit)
def signbit(x: Operand) -> Value:
    """The reciprocal shows the sign of a zero. That of a NaN counts as positive."""
    return (x < 0) | (1 / x < 0) if is_float(x.dtype) else x < 0


@rule(aten.bitwise_not, prims.bitwise_not)
def bitwise_not(x: Operand, result: Var) -> Value:
    return ops.logical_not(x) if result.dtype == torch.bool else -1 - x


@rule(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left)
def shift_left(x: Scalar, other: Scalar, result: Var) -> Value:
    x, other = promoted(result.dtype, x, other)
    return ops.where(other < 0, 0, x * ops.power(2, cast(other, torch.int64)))


@rule(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic)
def shift_right(x: Scalar, other: Scalar, result: Var) -> Value:
    x, other = cast(x, result.dtype), cast(other, result.dtype)
    return ops.where((other < 0) | (other > 62), ops.where(x < 0, -1, 0), x // 2**other)
