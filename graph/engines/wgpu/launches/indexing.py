"""The kernels that make or follow indices."""

from __future__ import annotations

import numpy as np

from graph.engines.dtypes import INT64, widened
from graph.engines.gpu.lowering import embedding_as_gather, without_repeats
from graph.engines.tensor import Tensor
from graph.engines.wgpu.launches.lines import sort_by
from graph.engines.wgpu.lowering import MAX_STEPS, Lowering, strided
from graph.engines.wgpu.shader import TYPES

_SCATTER_STEPS = MAX_STEPS // 2  # sorted indices of a line in one grid


def check_indices(
    to: Lowering, indices: Tensor, low: int, limit: int, ignored: int | None = None
) -> None:
    """No later grid runs unless every index is in [low, limit), or is `ignored`."""
    indices = without_repeats(indices.broadcast((1, 1, *indices.shape)[-3:]), range(3))
    rule = {"low": low, "limit": limit, "ignored": np.int64(ignored or 0)}
    arguments = {**strided(indices=indices), "shape": indices.shape, **rule}
    to.threads("find_bad_index", indices.size, **arguments, ignores=ignored is not None)
    to.threads("report_bad_index", min(indices.size, 1), **arguments)


def arange(to: Lowering, out: Tensor, start: int, step: int) -> None:
    to.threads("arange", out.size, out=out, start=np.int64(start), step=np.int64(step))


def _gather(to: Lowering, out: Tensor, indices: Tensor, x: Tensor) -> None:
    operands = strided(indices=indices, x=x)
    to.threads("gather", out.size, **operands, out=out, shape=indices.shape, limit=x.shape[1])


def gather(to: Lowering, out: Tensor, indices: Tensor, x: Tensor) -> None:
    check_indices(to, indices, -x.shape[1], x.shape[1])
    _gather(to, out, indices, x)


def _scatter(to: Lowering, out: Tensor, indices: Tensor, x: Tensor, adds: bool) -> None:
    """The indices are sorted, and one thread takes each run of equal ones, in their first order."""
    (outer, count, inner), limit = x.shape, out.shape[1]
    if not (x.size and limit):
        return
    lines = without_repeats(indices, (0, 2))
    order = to.scratch(lines.shape, INT64)
    sort_by(to, order, lines, "sort_key_of_index", limit=limit)
    added = f"formula_add_{TYPES[widened(x.dtype).name]}(total, value)"
    for first in range(0, count, _SCATTER_STEPS):
        shape = outer, min(_SCATTER_STEPS, count - first), inner
        to.threads(
            "scatter",
            outer * shape[1] * inner,
            **strided(out=out, indices=indices, x=x, order=order.broadcast(x.shape)),
            shape=shape,
            first=first,
            limit=limit,
            COMBINED=added if adds else "value",
        )


def gather_grad(to: Lowering, dx: Tensor, indices: Tensor, g: Tensor) -> None:
    check_indices(to, indices, -dx.shape[1], dx.shape[1])
    _scatter(to, dx, indices, g, adds=True)


def scatter(to: Lowering, out: Tensor, indices: Tensor, values: Tensor, from_end: bool) -> None:
    check_indices(to, indices, -out.shape[1] if from_end else 0, out.shape[1])
    _scatter(to, out, indices, values, adds=False)


def embedding(to: Lowering, out: Tensor, ids: Tensor, table: Tensor) -> None:
    table, indices, out = embedding_as_gather(table, ids, out)
    check_indices(to, ids, 0, table.shape[1])
    _gather(to, out, indices, table)


def embedding_grad(to: Lowering, dtable: Tensor, ids: Tensor, g: Tensor) -> None:
    check_indices(to, ids, 0, dtable.shape[0])
    _scatter(to, *embedding_as_gather(dtable, ids, g), adds=True)


LOWERINGS = [arange, gather, gather_grad, scatter, embedding, embedding_grad]
