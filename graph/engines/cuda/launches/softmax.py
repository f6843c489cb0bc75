"""Softmax, its logarithms and cross-entropy."""

from __future__ import annotations

from graph.engines.cuda.launches.indexing import check_indices
from graph.engines.cuda.lowering import Lowering, floats_of
from graph.engines.modes import LossReduction
from graph.engines.tensor import Tensor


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


LOWERINGS = [softmax, softmax_grad, cross_entropy, cross_entropy_grad]
