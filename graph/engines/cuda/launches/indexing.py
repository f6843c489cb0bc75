"""The kernels that make or follow indices."""

from __future__ import annotations

from typing import Any

from graph.engines.cuda.lowering import WARP, Fault, Lowering, ceil_div, floats_of, view_of
from graph.engines.dtypes import INT64
from graph.engines.tensor import Tensor

_CHUNK = 16384  # indices that one block checks


def check_indices(
    to: Lowering, indices: Tensor, low: int, limit: int, ignored: int | None = None
) -> None:
    """No later grid runs unless every index is in [low, limit), or is `ignored`."""
    for axis, stride in enumerate(indices.strides):
        if stride == 0:  # an index that is broadcast is read once
            indices = indices.narrow(axis, 0, min(indices.shape[axis], 1))
    rule = view_of(indices), low, limit, ignored or 0, int(ignored is not None)
    count, suspects = indices.size, None
    if count > _CHUNK:
        count = ceil_div(count, _CHUNK)
        suspects = to.scratch((count,), INT64)
        to.rows("indexing.find_suspects", INT64, (count, _CHUNK), rule, suspects, _CHUNK)
    if count:
        to.rows("indexing.check_indices", INT64, (1, count), rule, suspects, count, Fault)


def _owners(to: Lowering, rows: int, threads_each: int) -> int:
    """How many groups of threads divide the rows of a scatter: a power of two. Each group reads
    all the indices, so there are no more groups than can run at once."""
    return 1 << min(rows - 1, 1024 * to.multiprocessors // threads_each).bit_length()


def arange(to: Lowering, out: Tensor, start: int, step: int) -> None:
    to.threads("indexing.arange", INT64, out.size, out, out.size, start, step)


def embedding(to: Lowering, out: Tensor, ids: Tensor, table: Tensor) -> None:
    rows, width = table.shape
    check_indices(to, ids, 0, rows)
    arguments = floats_of(out), ids, floats_of(table), ids.size, width
    to.threads("indexing.embedding", out.dtype, out.size, *arguments)


def embedding_grad(to: Lowering, dtable: Tensor, ids: Tensor, g: Tensor) -> None:
    rows, width = dtable.shape
    check_indices(to, ids, 0, rows)
    if g.size and rows:
        lanes = ceil_div(width, WARP) * WARP
        owners = _owners(to, rows, lanes)
        arguments = dtable, ids, floats_of(g), ids.size, width, owners
        to.threads("indexing.embedding_grad", g.dtype, owners * lanes, *arguments)


def _elements(t: Tensor) -> tuple[Any, ...]:
    return floats_of(t), *view_of(t)[1:]


def gather(to: Lowering, out: Tensor, indices: Tensor, x: Tensor) -> None:
    check_indices(to, indices, -x.shape[1], x.shape[1])
    name = "indexing.gather_integers" if x.dtype == INT64 else "indexing.gather"
    to.threads(name, x.dtype, out.size, floats_of(out), view_of(indices), _elements(x))


def _scatter(to: Lowering, out: Tensor, indices: Tensor, x: Tensor, low: int, adds: bool) -> None:
    outer, n, inner = out.shape
    check_indices(to, indices, low, n)
    if x.size and n:
        owners = _owners(to, min(n, x.shape[1]), outer * inner)
        name = "indexing.scatter_integers" if x.dtype == INT64 else "indexing.scatter"
        arguments = _elements(out), view_of(indices), _elements(x), owners, int(adds)
        to.threads(name, x.dtype, outer * owners * inner, *arguments)


def gather_grad(to: Lowering, dx: Tensor, indices: Tensor, g: Tensor) -> None:
    _scatter(to, dx, indices, g, -dx.shape[1], adds=True)


def scatter(to: Lowering, out: Tensor, indices: Tensor, values: Tensor, from_end: bool) -> None:
    _scatter(to, out, indices, values, -out.shape[1] if from_end else 0, adds=False)


LOWERINGS = [arange, embedding, embedding_grad, gather, gather_grad, scatter]
