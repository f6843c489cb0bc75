"""Layer norm, RMS norm and batch norm."""

from __future__ import annotations

from typing import Any

import numpy as np

from graph.engines.dtypes import FLOAT32
from graph.engines.tensor import Tensor
from graph.engines.wgpu.launches.rows import FIRST_SUM_STAGE, SECOND_SUM_STAGE, Rows, reduce_rows
from graph.engines.wgpu.lowering import Lowering

_BOTH_SUMS = range(FIRST_SUM_STAGE, SECOND_SUM_STAGE + 1)
_LAST_SUM = _BOTH_SUMS[1:]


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
    reduce_rows(
        to,
        Rows(*x.shape),
        _BOTH_SUMS if center else _LAST_SUM,
        y=y,
        stats=stats,
        x=x,
        weight=weight,
        bias=bias,
        size=np.int64(x.shape[1]),
        eps=np.float64(eps),
        LOAD="norm_load",
        TERMS="norm_terms",
        FINISH="norm_finish",
        STORE="norm_store",
    )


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
    (rows, n), ins = x.shape, {"g": g, "x": x, "stats": stats}
    if dweight is not None or dbias is not None:
        reduce_rows(
            to,
            Rows(n, rows, run=1),
            _LAST_SUM,
            **ins,
            dweight=dweight,
            dbias=dbias,
            LOAD="norm_column_load",
            TERMS="part_terms",
            FINISH="norm_column_finish",
        )
    if dx is not None:  # last, since it may overwrite g
        reduce_rows(
            to,
            Rows(rows, n),
            _LAST_SUM,
            **ins,
            dx=dx,
            weight=weight,
            addend=addend,
            size=np.int64(n),
            center=center,
            START="norm_stats",
            LOAD="norm_grad_load",
            TERMS="norm_grad_terms",
            FINISH="norm_grad_finish",
            STORE="norm_grad_store",
            AS_STORED="" if dx.dtype == FLOAT32 else "pk_round_to_bfloat16",
        )


def _by_channel(to: Lowering, stages: range, x: Tensor, **kernel: Any) -> None:
    outer, channels, inner = x.shape
    rows = Rows(channels, outer * inner, run=inner)
    size = np.int64(rows.n)
    reduce_rows(to, rows, stages, x=x, inner=inner, size=size, LOAD="batch_load", **kernel)


def batch_stats(to: Lowering, mean: Tensor, variance: Tensor, x: Tensor) -> None:
    _by_channel(
        to,
        _BOTH_SUMS,
        x,
        g=None,
        mean=mean,
        variance=variance,
        START="batch_stats_start",
        TERMS="batch_stats_terms",
        FINISH="batch_stats_finish",
    )


def batch_norm_grad(
    to: Lowering,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    scale: Tensor,
) -> None:
    stores = {} if dx is None else {"dx": dx, "STORE": "batch_norm_grad_store"}
    _by_channel(
        to,
        _LAST_SUM,
        x,
        g=g,
        dweight=dweight,
        dbias=dbias,
        mean=mean,
        rstd=rstd,
        scale=scale,
        START="batch_norm_grad_start",
        TERMS="norm_grad_terms",
        FINISH="batch_norm_grad_finish",
        **stores,
    )


LOWERINGS = [norm, norm_grad, batch_stats, batch_norm_grad]
