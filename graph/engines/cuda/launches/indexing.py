"""The kernels that make or follow indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph.engines.cuda.lowering import WARP, Fault, Lowering, ceil_div
from graph.engines.tensor import INT64, Tensor

Tensors = Sequence[Tensor]
_PIECE = 16384  # indices that one block checks


def _view(t: Tensor) -> tuple[Any, ...]:
    t = t.broadcast((1, 1, *t.shape)[-3:])
    return t, t.shape, t.strides


def check(to: Lowering, indices: Tensor, low: int, limit: int, spared: int | None = None) -> None:
    """No later grid runs unless every index is in [low, limit), or is `spared`."""
    rule = _view(indices), low, limit, spared or 0, int(spared is not None)
    count, suspects = indices.size, None
    if count > _PIECE:
        count = ceil_div(count, _PIECE)
        suspects = to.scratch((count,), INT64)
        to.rows("indexing.find_suspects", INT64, (count, _PIECE), rule, suspects, _PIECE)
    if count:
        to.rows("indexing.check_indices", INT64, (1, count), rule, suspects, count, Fault)


def _owners(to: Lowering, rows: int, threads_each: int) -> int:
    """How many share out the rows of a scatter: a power of two. Each reads all the indices, so
    there are no more of them than run at once."""
    return 1 << min(rows - 1, 1024 * to.multiprocessors // threads_each).bit_length()


def arange(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (out,) = outs
    to.threads("indexing.arange", INT64, out.size, out, out.size, *params)


def embedding(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (out,), (ids, table) = outs, ins
    check(to, ids, 0, table.shape[0])
    to.threads("indexing.embedding", out.dtype, out.size, out, *ins, ids.size, table.shape[1])


def embedding_grad(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (dtable,), (ids, g) = outs, ins
    rows, width = dtable.shape
    check(to, ids, 0, rows)
    if g.size and rows:
        lanes = ceil_div(width, WARP) * WARP
        owners = _owners(to, rows, lanes)
        arguments = dtable, ids, g, ids.size, width, owners
        to.threads("indexing.embedding_grad", g.dtype, owners * lanes, *arguments)


def gather(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (out,), (indices, x) = outs, ins
    check(to, indices, -x.shape[1], x.shape[1])
    to.threads("indexing.gather", x.dtype, out.size, out, _view(indices), _view(x))


def gather_grad(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (dx,), (indices, g) = outs, ins
    outer, n, inner = dx.shape
    check(to, indices, -n, n)
    if g.size and n:
        owners = _owners(to, n, outer * inner)
        arguments = dx, _view(indices), _view(g), n, owners
        to.threads("indexing.gather_grad", g.dtype, outer * owners * inner, *arguments)


LOWERINGS = {
    "arange": arange,
    "embedding": embedding,
    "embedding_grad": embedding_grad,
    "gather": gather,
    "gather_grad": gather_grad,
}
