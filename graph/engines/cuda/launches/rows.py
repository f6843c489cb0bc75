"""Reductions, and the kernels that work along rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph.engines.cuda.launches.indexing import check
from graph.engines.cuda.lowering import WARP, WARPS, Lowering, ceil_div
from graph.engines.tensor import INT64, Tensor

CHUNK = 1024  # as in folds.cuh
_HADAMARD_PIECE = 2048  # as in hadamard.cu
Tensors = Sequence[Any]  # and None for an operand that was left out


def reduce(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[Any]) -> None:
    (out,), (x,), (kind, divisor) = outs, ins, params
    outer, n, inner = x.shape
    chunks = max(ceil_div(n, CHUNK), 1)
    target = out if chunks == 1 else to.scratch((outer, chunks, inner), x.dtype)
    by_columns = inner >= 4 and abs(x.strides[2]) < abs(x.strides[1])
    if by_columns:
        blocks = outer * chunks * ceil_div(inner, WARP)
    else:
        blocks = ceil_div(outer * chunks * inner, WARPS)
    flags = kind, int(x.dtype == INT64), int(by_columns)
    last_divisor = float(divisor if chunks == 1 and kind == 0 else 1)
    reduction = target, x, *x.shape, *x.strides, chunks, *flags, last_divisor
    to.blocks("reduce.reduce", x.dtype, blocks, reduction)
    if chunks > 1:
        reduce(to, outs, (target,), params)


def sum_rows(to: Lowering, out: Tensor, x: Tensor) -> None:
    """out (n,) is the sum of the rows of x (rows, n)."""
    reduce(to, (out,), (x.broadcast((1, *x.shape)),), (0, 1.0))


def softmax(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (x,) = ins
    to.rows("softmax.softmax", x.dtype, x.shape, *outs, x, x.shape[1], *params)


def softmax_grad(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (dx,) = outs
    to.rows("softmax.softmax_grad", dx.dtype, dx.shape, dx, *ins, dx.shape[1], *params)


def norm(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[Any]) -> None:
    x, (eps, center) = ins[0], params
    to.rows("norm.norm", x.dtype, x.shape, *outs, *ins, x.shape[1], float(eps), center)


def norm_grad(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (dx, dweight, dbias), (g, x, _, stats, _) = outs, ins
    rows, n = x.shape
    if dweight:
        chunks = ceil_div(rows, CHUNK)
        partials = dweight if chunks == 1 else to.scratch((chunks, n), x.dtype)
        blocks = chunks * ceil_div(n, WARP)
        to.blocks("norm.norm_weight_grad", x.dtype, blocks, partials, g, x, stats, rows, n)
        if chunks != 1:
            sum_rows(to, dweight, partials)
    if dbias:
        sum_rows(to, dbias, g)
    if dx:  # last, since it may overwrite g
        to.rows("norm.norm_grad", x.dtype, x.shape, dx, *ins, n, *params)


def cross_entropy(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (loss, stats, count), (logits, targets), (ignored, reduction) = outs, ins, params
    (rows, n), dtype = logits.shape, logits.dtype
    check(to, targets, 0, n, ignored)
    losses = to.scratch((rows,), dtype) if reduction else loss
    to.rows("softmax.cross_entropy", dtype, (rows, n), losses, stats, *ins, n, ignored)
    totals = loss, count, losses, targets, rows, *params
    to.rows("softmax.cross_entropy_total", dtype, (1, rows), *totals)


def cross_entropy_grad(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (dx,) = outs
    to.rows("softmax.cross_entropy_grad", dx.dtype, dx.shape, dx, *ins, dx.shape[1], *params)


def dropout(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[Any]) -> None:
    (y,), (p, stream) = outs, params
    to.threads("dropout.dropout", y.dtype, ceil_div(y.size, 4), y, *ins, y.size, float(p), stream)


def hadamard(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[float]) -> None:
    (y,), (x,), n = outs, ins, ins[0].shape[1]

    def scale(done: int) -> float:
        return float(params[0]) if done == n else 1.0

    done, pieces, pairs = min(n, _HADAMARD_PIECE), ceil_div(x.size, _HADAMARD_PIECE), x.size // 2
    to.blocks("hadamard.hadamard", x.dtype, pieces, y, x, x.size, done, scale(done))
    while done < n:
        to.threads("hadamard.hadamard_stage", x.dtype, pairs, y, pairs, done, scale(2 * done))
        done *= 2


LOWERINGS = {
    "reduce": reduce,
    "softmax": softmax,
    "softmax_grad": softmax_grad,
    "norm": norm,
    "norm_grad": norm_grad,
    "cross_entropy": cross_entropy,
    "cross_entropy_grad": cross_entropy_grad,
    "dropout": dropout,
    "hadamard": hadamard,
}
