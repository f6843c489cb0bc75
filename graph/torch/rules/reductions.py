"""Sums, moments, extremes and truth, over some axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.ops.elementwise import Elementwise
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.operands import cast
from graph.torch.lower.table import rule

Dims = int | Sequence[int] | None

# The square root of a sum of squares. Its slope at zero is taken as finite, so that the norm's
# gradient there is zero and not NaN.
ROOT = Elementwise(
    "sqrt", x=("hypot_grad(g, 0.5, y)", lambda g, half, y: g * (half / ops.where(y == 0, 1, y)))
)


def axes_of(x: Operand, dim: Dims) -> tuple[int, ...]:
    """To PyTorch an empty list means every axis, and a tensor with no axes has a dim 0."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(sorted(it % x.ndim for it in dims)) if x.ndim else ()


def _reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    """The rule that runs a function of (x, axes, keepdims) in the result's dtype."""

    def reduce(
        x: Operand,
        result: Var,
        dim: Dims = None,
        keepdim: bool = False,
        dims: Dims = None,
        output_dtype: Any = None,
    ) -> Value:
        x = cast(x, result.dtype)
        axes = axes_of(x, dim) if dims is None else tuple(dims)  # type: ignore[arg-type]
        if x.size and x.size == result.size:
            return x if x.shape == result.shape else x.reshape(result.shape)
        return function(x, axes, keepdim)

    return reduce


def _product(x: Operand, axes: tuple[int, ...], keepdims: bool) -> Value:
    """The last running product, whose gradient is exact where x has zeros."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
    if not x.size:
        return x.sum(axes, keepdims) + 1
    rows = x.transpose((*others, *axes)).reshape(prod(shape), -1)
    return rows.cumprod(1)[:, -1].reshape(shape)


rule(aten.sum, prims.sum)(_reduction(ops.sum))
rule(aten.mean)(_reduction(ops.mean))
rule(aten.prod, prims.prod)(_reduction(_product))
rule(aten.amax, prims.amax)(_reduction(ops.max))
rule(aten.amin, prims.amin)(_reduction(ops.min))
rule(aten.logsumexp, aten.special_logsumexp)(_reduction(ops.logsumexp))


@rule(aten.nansum)
def nansum(x: Operand, dim: Dims, keepdim: bool, result: Var) -> Value:
    return cast(ops.where(ops.isnan(x), 0, x), result.dtype).sum(axes_of(x, dim), keepdim)


def _truth(function: Callable[..., Value]) -> Callable[..., Value]:
    def reduce(x: Operand, dim: Dims = None, keepdim: bool = False) -> Value:
        return function(x, () if dim == [] else axes_of(x, dim), keepdim)

    return reduce


rule(aten.any, aten._is_any_true)(_truth(ops.any))
rule(aten.all, aten._is_all_true)(_truth(ops.all))


def _moments(root: bool, with_mean: bool) -> Callable[..., Any]:
    def moments(
        x: Operand,
        dim: Dims = None,
        keepdim: bool = False,
        unbiased: bool = True,
        correction: float | None = None,
    ) -> Any:
        axes, ddof = axes_of(x, dim), int(unbiased) if correction is None else correction
        spread = ops.var(x, axes, keepdim, ddof=max(ddof, 0))
        if ddof < 0:
            count = prod(x.shape[axis] for axis in axes)
            spread = spread * (count / (count - ddof))
        spread = apply(ROOT, spread) if root else spread
        return (spread, x.mean(axes, keepdim)) if with_mean else spread

    return moments


rule(aten.var)(_moments(root=False, with_mean=False))
rule(aten.std)(_moments(root=True, with_mean=False))
rule(aten.var_mean)(_moments(root=False, with_mean=True))
rule(aten.std_mean)(_moments(root=True, with_mean=True))


@rule(prims.var)
def prims_var(x: Operand, dims: Dims, correction: float | None) -> Value:
    return _moments(root=False, with_mean=False)(x, dims, correction=correction)


@rule(aten.count_nonzero)
def count_nonzero(x: Operand, dim: Dims) -> Value:
    return cast(x, torch.bool).sum(axes_of(x, dim))
