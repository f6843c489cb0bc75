"""The kernels that make or follow indices."""

from __future__ import annotations

from typing import Any

from graph.engines.cuda.launches.lines import sort_positions
from graph.engines.cuda.lowering import Fault, Lowering, floats_of, view_of
from graph.engines.dtypes import INT64
from graph.engines.gpu.lowering import ceil_div, embedding_as_gather, without_repeats
from graph.engines.tensor import Tensor

_CHUNK = 16384  # indices that one block checks
SHORT_LINE = 128  # indices that a thread of a scatter may read one by one. More are sorted first.


def check_indices(
    to: Lowering, indices: Tensor, low: int, limit: int, ignored: int | None = None
) -> None:
    """No later grid runs unless every index is in [low, limit), or is `ignored`."""
    indices = without_repeats(indices, range(indices.ndim))
    rule = view_of(indices), low, limit, ignored or 0, int(ignored is not None)
    count, candidates = indices.size, None
    if count > _CHUNK:
        count = ceil_div(count, _CHUNK)
        candidates = to.scratch((count,), INT64)
        to.rows("indexing.find_candidates", INT64, (count, _CHUNK), rule, candidates, _CHUNK)
    if count:
        to.rows("indexing.check_indices", INT64, (1, count), rule, candidates, count, Fault)


def arange(to: Lowering, out: Tensor, start: int, step: int) -> None:
    to.threads("indexing.arange", INT64, out.size, out, out.size, start, step)


def embedding(to: Lowering, out: Tensor, ids: Tensor, table: Tensor) -> None:
    rows, width = table.shape
    check_indices(to, ids, 0, rows)
    arguments = floats_of(out), ids, floats_of(table), ids.size, width
    to.threads("indexing.embedding", out.dtype, out.size, *arguments)


def _elements(t: Tensor) -> tuple[Any, ...]:
    return floats_of(t), *view_of(t)[1:]


def gather(to: Lowering, out: Tensor, indices: Tensor, x: Tensor) -> None:
    check_indices(to, indices, -x.shape[1], x.shape[1])
    name = "indexing.gather_integers" if x.dtype == INT64 else "indexing.gather"
    to.threads(name, x.dtype, out.size, floats_of(out), view_of(indices), _elements(x))


def _scatter(to: Lowering, out: Tensor, indices: Tensor, x: Tensor, low: int, adds: bool) -> None:
    (outer, n, inner), rows = x.shape, out.shape[1]
    check_indices(to, indices, low, rows)
    if not (x.size and rows):
        return
    suffix = "_integers" if x.dtype == INT64 else ""
    problem = _elements(out), _elements(x), view_of(indices), int(adds)
    # Each owner reads all of a line's indices, so there are no more owners than can run at once.
    room = 1024 * to.multiprocessors // (outer * inner)
    if n <= SHORT_LINE or room == 0:
        owners = 1 << min(rows - 1, n - 1, room).bit_length()
        to.threads(f"indexing.scatter{suffix}", x.dtype, outer * owners * inner, problem, owners)
        return
    lines = without_repeats(indices, (0, 2))
    order = to.scratch(lines.shape, INT64)
    sort_positions(to, order, lines, end=rows)
    arguments = problem, view_of(order.broadcast(x.shape))
    to.threads(f"indexing.scatter_runs{suffix}", x.dtype, x.size, *arguments)


def embedding_grad(to: Lowering, dtable: Tensor, ids: Tensor, g: Tensor) -> None:
    if not g.size:  # ids that are spread over no columns would go unchecked
        return check_indices(to, ids, 0, dtable.shape[0])
    _scatter(to, *embedding_as_gather(dtable, ids, g), 0, adds=True)


def gather_grad(to: Lowering, dx: Tensor, indices: Tensor, g: Tensor) -> None:
    _scatter(to, dx, indices, g, -dx.shape[1], adds=True)


def scatter(to: Lowering, out: Tensor, indices: Tensor, values: Tensor, from_end: bool) -> None:
    _scatter(to, out, indices, values, -out.shape[1] if from_end else 0, adds=False)


LOWERINGS = [arange, embedding, embedding_grad, gather, gather_grad, scatter]
