"""Reductions, prefix scans and sorts along the middle axis of (outer, n, inner)."""

from __future__ import annotations

from graph.engines.cuda.lowering import CONSTANTS, WARP, Lowering, floats_of, view_of
from graph.engines.dtypes import INT64, widened
from graph.engines.gpu.lowering import ceil_div, power_of_two
from graph.engines.modes import ReduceKind
from graph.engines.tensor import Tensor

_NO_VIEW = None, (0, 0, 0), (0, 0, 0)
_RADIX, _SORT_TILE = CONSTANTS["REDUCE_RADIX"], CONSTANTS["SORT_TILE"]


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


def cumulate(
    to: Lowering, out: Tensor, x: Tensor, weights: Tensor | None, kind: int, reverse: bool
) -> None:
    name = "lines.cumulate_integers" if x.dtype == INT64 else "lines.cumulate"
    views = view_of(x), _NO_VIEW if weights is None else view_of(weights)
    to.threads(name, x.dtype, x.shape[0] * x.shape[2], out, *views, kind, int(reverse))


def sort_positions(
    to: Lowering,
    indices: Tensor,
    x: Tensor,
    descending: bool = False,
    nan_first: bool = False,
    end: int = 0,
) -> None:
    """A stable sort, in which a negative integer counts from `end`."""
    if not indices.size:
        return
    (outer, n, inner), k = x.shape, indices.shape[1]
    rule = view_of(x), k, int(x.dtype == INT64), int(descending), int(nan_first), end
    widths = [min(power_of_two(n), _SORT_TILE)]
    while widths[-1] < n:
        widths.append(2 * widths[-1])
    # The merges go back and forth between two buffers, and the last leaves one run in `indices`.
    slots = [min(n, ceil_div(n, width) * min(width, k)) for width in widths[:-1]]
    buffers = [to.scratch((outer, max(slots), inner), INT64) for _ in slots[:2]]
    levels = [*(buffers[i % 2].narrow(1, 0, count) for i, count in enumerate(slots)), indices]
    tiles = ceil_div(outer * inner * ceil_div(n, widths[0]) * widths[0], _SORT_TILE)
    to.blocks("lines.sort_tiles", x.dtype, tiles, view_of(levels[0]), rule, widths[0])
    for runs, merged, width in zip(levels, levels[1:], widths):
        arguments = view_of(merged), view_of(runs), rule, width
        to.threads("lines.merge_runs", x.dtype, runs.size, *arguments)


def sort(to: Lowering, indices: Tensor, x: Tensor, descending: bool, nan_first: bool) -> None:
    sort_positions(to, indices, x, descending, nan_first)


LOWERINGS = [reduce, cumulate, sort]
