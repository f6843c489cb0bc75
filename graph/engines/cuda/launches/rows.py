"""Reductions, and the kernels that work along rows."""

from __future__ import annotations

from graph.engines.cuda.launches.indexing import check_indices
from graph.engines.cuda.lowering import CONSTANTS, WARP, Lowering, floats_of
from graph.engines.dtypes import INT64, widened
from graph.engines.lowering import ceil_div
from graph.engines.modes import LossReduction, ReduceKind
from graph.engines.tensor import Tensor

_RADIX = CONSTANTS["REDUCE_RADIX"]


def reduce(to: Lowering, out: Tensor, x: Tensor, kind: int, divisor: float) -> None:
    outer, n, inner = x.shape
    by_columns = inner >= 4 and abs(x.strides[2]) < abs(x.strides[1])
    threads = WARP if not by_columns and _RADIX < n <= _RADIX * WARP else 1
    partials = 1
    while partials * threads * _RADIX < n:
        partials *= 2
    if partials == 1:
        target = out
    elif by_columns:
        target = to.scratch((outer, partials, inner), widened(x.dtype))
    else:
        target = to.scratch((outer, inner, partials), widened(x.dtype)).permute((0, 2, 1))
    flags = kind, x.dtype == INT64, by_columns, threads
    last_divisor = float(divisor if partials == 1 and kind == ReduceKind.SUM else 1)
    reduction = floats_of(target), floats_of(x), x.shape, x.strides, partials, *flags, last_divisor
    to.threads("reduce.reduce", x.dtype, target.size * threads, reduction)
    if partials > 1:
        reduce(to, out, target, kind, divisor)


def softmax(to: Lowering, y: Tensor, x: Tensor, kind: int) -> None:
    to.rows("softmax.softmax", x.dtype, x.shape, floats_of(y), floats_of(x), x.shape[1], kind)


def softmax_grad(to: Lowering, dx: Tensor, g: Tensor, saved: Tensor, kind: int) -> None:
    operands = map(floats_of, (dx, g, saved))
    to.rows("softmax.softmax_grad", dx.dtype, dx.shape, *operands, dx.shape[1], kind)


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
    (rows, n), dtype = logits.shape, stats.dtype
    check_indices(to, targets, 0, n, ignore_index)
    losses = floats_of(loss if reduction == LossReduction.NONE else to.scratch((rows,), dtype))
    each_row = losses, stats, floats_of(logits), targets, n, ignore_index
    to.rows("softmax.cross_entropy", dtype, (rows, n), *each_row)
    totals = floats_of(loss), count, losses, targets, rows, ignore_index, reduction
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
    operands = floats_of(dlogits), floats_of(logits), targets, stats, count, floats_of(g)
    arguments = *operands, logits.shape[1], ignore_index, reduction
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
    cross_entropy,
    cross_entropy_grad,
    random_bits,
    dropout,
    hadamard,
]
