"""Norms of vectors, and distances between them. The gradient of one that is zero is zero."""

from __future__ import annotations

from math import inf

import numpy as np

from graph import ops
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.torch.errors import Unsupported
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.operands import cast, known
from graph.torch.lower.table import rule
from graph.torch.rules.elementwise import absolute
from graph.torch.rules.reductions import ROOT, Dims, axes_of


@rule(aten.linalg_vector_norm)
def vector_norm(x: Operand, ord: float, dim: Dims, keepdim: bool, result: Var) -> Value:
    """An element that is zero gets no gradient, at any order."""
    x, axes = cast(x, result.dtype), axes_of(x, dim)
    if ord == 2:
        return apply(ROOT, ops.square(x).sum(axes, keepdim))
    if ord == 0:
        return cast(x != 0, result.dtype).sum(axes, keepdim)
    if ord in (1, inf, -inf):
        function = ops.sum if ord == 1 or not x.size else ops.max if ord > 0 else ops.min
        return function(absolute(x), axes, keepdim)
    return _power(_power(absolute(x), ord).sum(axes, keepdim), 1 / ord)


def _power(x: Value, exponent: float) -> Value:
    """`x ** exponent`, with no gradient where x is zero."""
    zero = x == 0
    return ops.where(zero, 0 if exponent > 0 else inf, ops.where(zero, 1, x) ** exponent)


@rule(aten.norm)
def norm(
    x: Operand, p: float | None, result: Var, dim: Dims = None, keepdim: bool = False
) -> Value:
    return vector_norm(x, 2 if p is None else p, dim, keepdim, result)


def _distance(a: Value, b: Value, p: float, result: Var) -> Value:
    if p == inf and result.requires_grad:
        raise Unsupported("with p=inf each tie gets the whole gradient")
    return vector_norm(known(a - b), p, -1, False, result)


@rule(aten._cdist_forward)
def cdist(x1: Operand, x2: Operand, p: float, compute_mode: int | None, result: Var) -> Value:
    """PyTorch has already sent to `_euclidean_dist` what `compute_mode` asks it to."""
    return _distance(x1.unsqueeze(-2), x2.unsqueeze(-3), p, result)


@rule(aten._pdist_forward)
def pdist(x: Operand, p: float, result: Var) -> Value:
    first, second = [ops.take(x, it, 0) for it in np.triu_indices(x.shape[0], 1)]
    return _distance(first, second, p, result)


@rule(aten._euclidean_dist)
def euclidean_distance(x1: Operand, x2: Operand) -> Value:
    lengths = ops.square(x1).sum(-1, keepdims=True) + ops.square(x2).sum(-1).unsqueeze(-2)
    return _power(ops.relu(lengths - 2 * (x1 @ x2.swapaxes(-1, -2))), 0.5)
