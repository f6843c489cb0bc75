"""Reductions, and the kernels that work along rows."""

from __future__ import annotations

from graph.engines.cuda.launches.indexing import check_indices
from graph.engines.cuda.lowering import CONSTANTS, WARP, WARPS, Lowering, ceil_div, floats_of
from graph.engines.dtypes import INT64
from graph.engines.modes import LossReduction, ReduceKind
from graph.engines.tensor import Tensor

CHUNK = CONSTANTS["REDUCE_CHUNK"]


def reduce(to: Lowering, out: Tensor, x: Tensor, kind: int, divisor: float) -> None:
    outer, n, inner = x.shape
    chunks = max(ceil_div(n, CHUNK), 1)
    target = out if chunks == 1 else to.scratch((outer, chunks, inner), x.dtype)
    by_columns = inner >= 4 and abs(x.strides[2]) < abs(x.strides[1])
    if by_columns:
        blocks = outer * chunks * ceil_div(inner, WARP)
    else:
        blocks = ceil_div(outer * chunks * inner, WARPS)
    flags = kind, x.dtype == INT64, by_columns
    last_divisor = float(divisor if chunks == 1 and kind == ReduceKind.SUM else 1)
    reduction = target, x, *x.shape, *x.strides, chunks, *flags, last_divisor
    to.blocks("reduce.reduce", x.dtype, blocks, reduction)
    if chunks > 1:
        reduce(to, out, target, kind, divisor)


def sum_rows(to: Lowering, out: Tensor, x: Tensor) -> None:
    """out (n,) is the sum of the rows of x (rows, n)."""
    reduce(to, out, x.broadcast((1, *x.shape)), ReduceKind.SUM, 1)


def softmax(to: Lowering, y: Tensor, x: Tensor, kind: int) -> None:
    to.rows("softmax.softmax", x.dtype, x.shape, y, x, x.shape[1], kind)


def softmax_grad(to: Lowering, dx: Tensor, g: Tensor, saved: Tensor, kind: int) -> None:
    to.rows("softmax.softmax_grad", dx.dtype, dx.shape, dx, g, saved, dx.shape[1], kind)


def norm(
    to: Lowering,
    y: Tensor,
    stats: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
) -> None:
    to.rows("norm.norm", x.dtype, x.shape, y, stats, x, weight, bias, x.shape[1], eps, center)


def norm_grad(
    to: Lowering,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    g: Tensor,
    x: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    addend: Tensor | None,
    center: bool,
) -> None:
    rows, n = x.shape
    if dweight is not None:
        chunks = ceil_div(rows, CHUNK)
        partials = dweight if chunks == 1 else to.scratch((chunks, n), x.dtype)
        blocks = chunks * ceil_div(n, WARP)
        to.blocks("norm.norm_weight_grad", x.dtype, blocks, partials, g, x, stats, rows, n)
        if chunks != 1:
            sum_rows(to, dweight, partials)
    if dbias is not None:
        sum_rows(to, dbias, g)
    if dx is not None:  # last, since it may overwrite g
        to.rows("norm.norm_grad", x.dtype, x.shape, dx, g, x, weight, stats, addend, n, center)


def cross_entropy(
    to: Lowering,
    loss: Tensor,
    stats: Tensor,
    count: Tensor,
    logits: Tensor,
    targets: Tensor,
    ignore_index: int,
    reduction: int,
) -> None:
    (rows, n), dtype = logits.shape, logits.dtype
    check_indices(to, targets, 0, n, ignore_index)
    losses = loss if reduction == LossReduction.NONE else to.scratch((rows,), dtype)
    each_row = losses, stats, logits, targets, n, ignore_index
    to.rows("softmax.cross_entropy", dtype, (rows, n), *each_row)
    totals = loss, count, losses, targets, rows, ignore_index, reduction
    to.rows("softmax.cross_entropy_total", dtype, (1, rows), *totals)


def cross_entropy_grad(
    to: Lowering,
    dlogits: Tensor,
    logits: Tensor,
    targets: Tensor,
    stats: Tensor,
    count: Tensor,
    g: Tensor,
    ignore_index: int,
    reduction: int,
) -> None:
    arguments = dlogits, logits, targets, stats, count, g, logits.shape[1], ignore_index, reduction
    to.rows("softmax.cross_entropy_grad", logits.dtype, logits.shape, *arguments)


def random_bits(to: Lowering, out: Tensor, key: Tensor, stream: int) -> None:
    threads = ceil_div(out.size, CONSTANTS["DROPOUT_PER_THREAD"])
    to.threads("dropout.random_bits", INT64, threads, out, key, out.size, stream)


def dropout(to: Lowering, y: Tensor, x: Tensor, key: Tensor, p: float, stream: int) -> None:
    threads = ceil_div(y.size, CONSTANTS["DROPOUT_PER_THREAD"])
    to.threads(
        "dropout.dropout", y.dtype, threads, floats_of(y), floats_of(x), key, y.size, p, stream
    )


def hadamard(to: Lowering, y: Tensor, x: Tensor, scale: float) -> None:
    n, chunk, pairs = x.shape[1], CONSTANTS["HADAMARD_CHUNK"], x.size // 2

    def factor(done: int) -> float:
        return scale if done == n else 1.0

    done, blocks = min(n, chunk), ceil_div(x.size, chunk)
    to.blocks("hadamard.hadamard", x.dtype, blocks, y, x, x.size, done, factor(done))
    while done < n:
        to.threads("hadamard.hadamard_stage", x.dtype, pairs, y, pairs, done, factor(2 * done))
        done *= 2


LOWERINGS = [
    reduce,
    softmax,
    softmax_grad,
    norm,
    norm_grad,
    cross_entropy,
    cross_entropy_grad,
    random_bits,
    dropout,
    hadamard,
]
