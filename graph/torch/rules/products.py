"""Products of matrices and vectors. PyTorch defines the others, such as `tensordot`, by these."""

from __future__ import annotations

from typing import Any

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.dtypes import is_narrow
from graph.torch.errors import Unsupported
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.operands import known
from graph.torch.lower.table import rule
from graph.torch.rules.promotion import Scalar, is_number, promoted, scaled

_FACTORS = ("alpha", "beta")


def _product(a: Operand, b: Operand, result: Var) -> Value:
    if result.dtype.is_floating_point:
        return a @ b
    # Our matmul computes in floats, which cannot hold every integer.
    if b.ndim == 1:
        return (a * b).sum(-1)
    return (a.unsqueeze(-1) * (b if a.ndim == 1 else b.unsqueeze(-3))).sum(-2)


def _added(x: Operand, product: Value, beta: Scalar, alpha: Scalar, result: Var) -> Any:
    """`beta * x + alpha * product`. With a beta of zero, not even a NaN in x has any effect."""
    term = scaled(known(product), alpha, result.dtype)
    if is_number(beta, 0):
        return term
    if isinstance(beta, Operand):
        x = known(ops.where(beta == 0, 0, x))
    return ops.add(*promoted(result.dtype, term, scaled(x, beta, result.dtype)))


@rule(aten.matmul, aten.linalg_matmul, aten.vdot)
def matmul(x: Operand, other: Operand, result: Var) -> Value:
    return _product(x, other, result)


@rule(aten.mm.default, aten.bmm.default)
def mm(x: Operand, mat2: Operand, result: Var) -> Value:
    return _product(x, mat2, result)


@rule(aten.mv)
def mv(x: Operand, vec: Operand, result: Var) -> Value:
    return _product(x, vec, result)


@rule(aten.dot)
def dot(x: Operand, tensor: Operand) -> Value:
    return (x * tensor).sum()


@rule(aten.addmm.default, scalars=_FACTORS)
def addmm(x: Operand, mat1: Operand, mat2: Operand, beta: Any, alpha: Any, result: Var) -> Value:
    is_bias = x.shape == mat2.shape[1:] and is_number(alpha, 1) and is_number(beta, 1)
    if is_bias and is_narrow(x.dtype):  # as one op, so that the weight need not be widened
        return ops.linear(mat1, mat2.T, x)
    return _added(x, _product(mat1, mat2, result), beta, alpha, result)


@rule(aten.addmv, scalars=_FACTORS)
def addmv(x: Operand, mat: Operand, vec: Operand, beta: Any, alpha: Any, result: Var) -> Value:
    return _added(x, _product(mat, vec, result), beta, alpha, result)


@rule(aten.baddbmm.default, aten.addbmm, scalars=_FACTORS)
def baddbmm(
    x: Operand, batch1: Operand, batch2: Operand, beta: Any, alpha: Any, result: Var
) -> Value:
    product = _product(batch1, batch2, result)
    return _added(x, product if result.ndim == 3 else product.sum(0), beta, alpha, result)


@rule(aten.einsum)
def einsum(equation: str, tensors: list[Operand], path: Any, result: Var) -> Value:
    """`path` only suggests an order for the products, and ours is chosen from the shapes."""
    if not result.dtype.is_floating_point:
        raise Unsupported("our einsum computes in floats")
    return ops.einsum(equation, *tensors)
