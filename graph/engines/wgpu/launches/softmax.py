"""Softmax, its logarithms and cross-entropy."""

from __future__ import annotations

from typing import Any

import numpy as np

from graph.engines.dtypes import FLOAT32, FLOAT64, INT64
from graph.engines.gpu.lowering import ceil_div
from graph.engines.modes import LossReduction, SoftmaxKind
from graph.engines.tensor import Tensor
from graph.engines.wgpu.launches.indexing import check_indices
from graph.engines.wgpu.launches.rows import (
    FIRST_SUM_STAGE,
    MAX_STAGE,
    Rows,
    reduce_rows,
    store_rows,
)
from graph.engines.wgpu.lowering import Lowering

_LOSS_CHUNK = 2048  # losses that one workgroup adds


def _sum_exponentials(to: Lowering, x: Tensor, **kernel: Any) -> None:
    stages = range(MAX_STAGE, FIRST_SUM_STAGE + 1)
    reduce_rows(
        to, Rows(*x.shape), stages, x=x, LOAD="softmax_load", TERMS="softmax_terms", **kernel
    )


def softmax(to: Lowering, y: Tensor, x: Tensor, kind: int) -> None:
    stores = {} if kind == SoftmaxKind.LOGSUMEXP else {"STORE": "softmax_store"}
    _sum_exponentials(to, x, y=y, kind=kind, FINISH="softmax_finish", **stores)


def softmax_grad(to: Lowering, dx: Tensor, g: Tensor, saved: Tensor, kind: int) -> None:
    if kind == SoftmaxKind.LOGSUMEXP:
        return _sum_exponentials(
            to, saved, dx=dx, g=g, FINISH="logsumexp_grad_finish", STORE="logsumexp_grad_store"
        )
    reduce_rows(
        to,
        Rows(*dx.shape),
        range(FIRST_SUM_STAGE, FIRST_SUM_STAGE + 1),
        dx=dx,
        g=g,
        y=saved,
        kind=kind,
        LOAD="softmax_grad_load",
        TERMS="softmax_grad_terms",
        FINISH="softmax_grad_finish",
        STORE="softmax_grad_store",
    )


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
    (rows, classes), reduces = logits.shape, reduction != LossReduction.NONE
    check_indices(to, targets, 0, classes, ignore_index)
    losses = to.scratch((rows,), FLOAT32) if reduces else loss
    terms = {"losses": losses, "targets": targets, "ignored": np.int64(ignore_index)}
    _sum_exponentials(
        to,
        logits,
        **terms,
        stats=stats,
        classes=classes,
        FINISH="cross_entropy_finish",
        SKIPPED="is_ignored(row)",
    )
    terms |= {"TERM": "loss_of_row", "chunk": _LOSS_CHUNK, "size": rows}
    while (rows := ceil_div(rows, _LOSS_CHUNK)) > 1:
        sums, counts = to.scratch((rows,), FLOAT64), to.scratch((rows,), INT64)
        to.groups("total_loss", rows, **terms, sums=sums, count=counts, SUM="total.sum")
        terms |= {"TERM": "loss_of_chunk", "losses": sums, "targets": counts, "size": rows}
    results = {"sums": loss if reduces else None, "count": count, "reduction": reduction}
    to.groups(
        "total_loss", 1, **terms, **results, SUM="pk_total_loss(total.sum, count, args.reduction)"
    )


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
    store_rows(
        to,
        Rows(*logits.shape),
        dx=dlogits,
        x=logits,
        targets=targets,
        stats=stats,
        count=count,
        g=g,
        ignored=np.int64(ignore_index),
        reduction=reduction,
        START="cross_entropy_grad_start",
        LOAD="softmax_load",
        STORE="cross_entropy_grad_store",
    )


LOWERINGS = [softmax, softmax_grad, cross_entropy, cross_entropy_grad]
