"""PyTorch's type promotion, in which a tensor with no axes counts for less than one with some."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.op import result_type
from graph.torch.ir.program import Var
from graph.torch.lower.operands import cast, known
from graph.torch.tensors.dtypes import NARROW_INTEGERS, held_as, wrapped

Scalar = Operand | float
"""A tensor, a Python number, or a Python float that is an input."""


def promoted(dtype: torch.dtype, *operands: Any) -> list[Any]:
    """The operands, such that an elementwise op on them computes in `dtype`. Its kernel converts
    what it loads, so nothing is cast where our own promotion agrees."""
    if dtype in NARROW_INTEGERS:
        operands = tuple(_narrowed(it, dtype) for it in operands)
    if not any(isinstance(it, Operand) for it in operands):
        return [cast(it, dtype) for it in operands]
    tensors = [it.tensor if isinstance(it, Operand) else it for it in operands]
    if result_type(*tensors) == held_as(dtype):
        return [*operands]
    number = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    return [cast(it, dtype) if isinstance(it, Operand) else number(it) for it in operands]


def common_dtype(a: Var | float, b: Var | float) -> torch.dtype:
    """The dtype in which two arguments of a call are compared."""
    return torch.result_type(_example(a), _example(b))


def is_number(x: Any, number: float) -> bool:
    return isinstance(x, int | float) and x == number


def scaled(x: Scalar, factor: Scalar, dtype: torch.dtype) -> Scalar:
    """`x * factor`, with no launch for a factor of one."""
    if is_number(factor, 1):
        return x
    if isinstance(x, Operand) or isinstance(factor, Operand):
        return known(ops.multiply(*promoted(dtype, x, factor)))
    return x * factor


def unary(function: Callable[..., Any]) -> Callable[..., Any]:
    """The rule that runs a function of one operand in the result's dtype."""
    return lambda x, result: function(cast(x, result.dtype))


def binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other, result: function(*promoted(result.dtype, x, other))


def _narrowed(x: Scalar, dtype: torch.dtype) -> Scalar:
    """Only a number, or a tensor with no axes, can be wider than the dtype that it is given."""
    if not isinstance(x, Operand):
        return wrapped(int(x), dtype)
    return x if x.ndim else known(wrapped(cast(x, dtype), dtype))


def _example(x: Var | float) -> Any:
    if not isinstance(x, Var):
        return x
    return 0.0 if x.is_number else torch.empty((0,) * min(x.ndim, 1), dtype=x.dtype)
