"""Attention and its gradients.

A query's sums run over its keys in order, and its maximum is found before them rather than online.
So its bits do not depend on padding, packing or chunking. To compute each product only once under
that rule, the scores lie in scratch between the grids:

    scores = q k^T                  and in backward, grads = g v^T
    the scores become weights       and grads become the gradients of the scores
    out = weights v                 or dq = grads k, dk = grads^T q and dv = weights^T g

These run over one slice of the queries after another, which bounds the scratch. Every tensor here
is viewed as (batch, heads of k, members of such a head's group, rows, columns).
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from graph.engines.dtypes import FLOAT32
from graph.engines.gpu.lowering import ceil_div, power_of_two, ranges
from graph.engines.gpu.slices import SLICE_SCORES, Range, row_major_slices
from graph.engines.tensor import Shape, Tensor, row_major
from graph.engines.wgpu.launches.programs import axes
from graph.engines.wgpu.launches.tiles import MAX_INNER, add_tiles
from graph.engines.wgpu.lowering import Lowering

_MEMBERS, _ROWS, _COLUMNS = 2, 3, 4
_MEMBER_STEPS = 8  # the loop iterations that a thread spends to start on a member
_WARP = 32


def _narrowed(t: Tensor, *parts: Range) -> Tensor:
    """The tensor with each of its first axes cut to a range."""
    for axis, part in enumerate(parts):
        t = t.narrow(axis, *part)
    return t


def _split(t: Tensor, axis: int, *sizes: int) -> Tensor:
    """The tensor with one axis split into axes of these sizes."""
    shape = (*t.shape[:axis], *sizes, *t.shape[axis + 1 :])
    strides = [n * t.strides[axis] for n in row_major(sizes)]
    return Tensor(
        t.buffer, t.offset, shape, (*t.strides[:axis], *strides, *t.strides[axis + 1 :]), t.dtype
    )


class _Slice(NamedTuple):
    parts: tuple[Range, ...]
    """Its range along each of the first four axes."""
    diagonal: int
    """Its query i may see the keys up to i + diagonal."""
    first_row: int
    starts_group: bool
    ends_group: bool

    @property
    def shape(self) -> Shape:
        return tuple([count for _, count in self.parts])

    def of_queries(self, t: Tensor) -> Tensor:
        return _narrowed(t, *self.parts)

    def of_keys(self, t: Tensor) -> Tensor:
        return _narrowed(t, *self.parts[:_MEMBERS])


class _Problem:
    """What forward and backward share: the operands, and the grids over one slice."""

    def __init__(
        self,
        to: Lowering,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        stats: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        key: Tensor | None,
        heads: int,
        kv_heads: int,
        causal: bool,
        scale: float,
        p: float,
        stream: int,
    ) -> None:
        self._to, self._heads, self.scale = to, (kv_heads, heads // kv_heads), float(scale)
        # With a single query, a group's heads are the rows, so k and v are read once for them all.
        self._single = q.shape[1] == 1
        self._causal, self._keys = causal and not self._single, k.shape[1]
        self.q, self.k, self.v = self.over_queries(q), self.over_keys(k), self.over_keys(v)
        self._stats, self._pairs = self._by_head(stats), {"mask": mask, "bias": bias}
        self._dropout = {"key": key, "p": np.float64(p), "stream": np.int64(stream)}
        self._scratch: dict[str, Tensor] = {}

    def _by_head(self, t: Tensor) -> Tensor:
        """Views (batch, heads, queries, columns) with the five axes of this module."""
        t = _split(t, 1, *self._heads)
        return t.permute((0, 1, 3, 2, 4)) if self._single else t

    def over_queries(self, t: Tensor) -> Tensor:
        heads = prod(self._heads)
        return self._by_head(_split(t, 2, heads, t.shape[2] // heads).permute((0, 2, 1, 3)))

    def over_keys(self, t: Tensor) -> Tensor:
        heads = self._heads[0]
        return _split(t, 2, heads, 1, t.shape[2] // heads).permute((0, 2, 3, 1, 4))

    def slices(self) -> Iterator[_Slice]:
        """They come in the order of the sums of dk and dv. Backward's scratch fits in one page."""
        shape, first_row = self.q.shape[:_COLUMNS], 0
        scores = min(SLICE_SCORES, self._to.page_bytes // (2 * FLOAT32.itemsize))
        for parts in row_major_slices(shape, scores // max(self._keys, 1)):
            diagonal = self._keys + (parts[_ROWS][0] - shape[_ROWS] if self._causal else 0)
            starts = not any(first for first, _ in parts[_MEMBERS:])
            ends = all(sum(part) == n for part, n in zip(parts[_MEMBERS:], shape[_MEMBERS:]))
            yield (it := _Slice(parts, diagonal, first_row, starts, ends))
            first_row += prod(it.shape)

    def _reused(self, name: str, shape: Shape) -> Tensor:
        """Scratch that serves every slice."""
        if name not in self._scratch:
            self._scratch[name] = self._to.scratch(shape, FLOAT32)
        t = self._scratch[name]
        return Tensor(t.buffer, t.offset, shape, row_major(shape), FLOAT32)

    def dots(self, name: str, it: _Slice, x: Tensor, y: Tensor) -> Tensor:
        """x y^T, for x over the queries and y over the keys, but for the tiles that are hidden."""
        out = self._reused(name, (*it.shape, self._keys))
        x, y = it.of_queries(x), it.of_keys(y).swapped()
        self._product(name, it, out, x, y, (-x.shape[_ROWS], x.shape[_COLUMNS]), masked=False)
        return out

    def sum_over_keys(
        self, it: _Slice, out: Tensor, weights: Tensor, values: Tensor, factor: float | None
    ) -> None:
        """With no factor, each row is divided by the sum of its exponentials."""
        band = -weights.shape[_ROWS], it.diagonal + 1
        self._product("rows", it, it.of_queries(out), weights, it.of_keys(values), band, factor)

    def sum_over_queries(
        self, name: str, it: _Slice, out: Tensor, weights: Tensor, values: Tensor, factor: float
    ) -> None:
        factors, band = (weights.swapped(), it.of_queries(values)), (-it.diagonal, it.shape[_ROWS])
        place = it.starts_group, it.ends_group
        self._product(name, it, it.of_keys(out), *factors, band, factor, place=place)

    def _product(
        self,
        name: str,
        it: _Slice,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        band: tuple[int, int],
        factor: float | None = 1.0,
        masked: bool = True,
        place: tuple[bool, bool] = (True, True),
    ) -> None:
        """factor * a @ b, summed over the members too if `out` has only one. `band` is as in
        tile.wgsl, and `place` says whether the chains start here, and whether they end here."""
        b = b.broadcast((*a.shape[:_ROWS], *b.shape[_ROWS:]))
        members, inner = a.shape[_MEMBERS] // out.shape[_MEMBERS], a.shape[_COLUMNS]
        runs = ranges(members, MAX_INNER // (inner + _MEMBER_STEPS))
        pieces = list(product(runs, ranges(inner, MAX_INNER)))
        # Unfinished sums wait in float32, so that a narrow result is rounded only once.
        waits = out.dtype != FLOAT32 and (len(pieces) > 1 or not all(place))
        carried = self._reused(name, out.shape) if waits else out
        inverse = it.of_queries(self._stats).narrow(_COLUMNS, 1, 1)
        by_row = inverse.strides[:_COLUMNS] if factor is None else ()
        for n, (run, (first, count)) in enumerate(pieces):
            starts, ends = place[0] and n == 0, place[1] and n + 1 == len(pieces)
            x, y = a.narrow(_COLUMNS, first, count), b.narrow(_ROWS, first, count)
            if members > 1:
                x, y = x.narrow(_MEMBERS, *run), y.narrow(_MEMBERS, *run)
            result = out if ends else carried
            add_tiles(
                self._to,
                "attention_product",
                out.shape,
                x,
                y,
                None if starts else carried,
                out=result,
                out_strides=axes(result.strides),
                inverse=inverse,
                inverse_strides=axes((*by_row, 0)),
                shape=axes(out.shape, 1),
                members=run[1],
                band=(band[0] - first, band[1] - first),
                diagonal=out.shape[_COLUMNS] if masked else it.diagonal,
                masked=int(masked),
                normalizes=int(ends and factor is None),
                factor=factor if ends and factor is not None else 1.0,
                RANK=out.ndim,
                MASKED=True,
                PROGRAM="attention_store(place, product);",
            )

    def softmax(self, it: _Slice, scores: Tensor) -> None:
        self._rows("attention_softmax", ("other_keys", "summed_keys"), it, {}, scores=scores)

    def softmax_grad(self, it: _Slice, scores: Tensor, grads: Tensor, dbias: Tensor | None) -> None:
        passes, pairs = ("summed_keys", "other_keys"), {"dbias": dbias}
        self._rows("attention_softmax_grad", passes, it, pairs, scores=scores, grads=grads)

    def _rows(
        self,
        function: str,
        passes: tuple[str, str],
        it: _Slice,
        pairs: dict[str, Tensor | None],
        **arguments: Any,
    ) -> None:
        """The grids of a kernel of attention_softmax.wgsl, which makes these passes in order."""
        to, keys, rows = self._to, self._keys, prod(it.shape)
        # A thread has some four keys. A query has at most a warp, unless that leaves cores idle.
        spare = power_of_two(to.cores * to.group_size // max(rows, 1))
        lanes = min(power_of_two(ceil_div(keys, 4)), max(spare, _WARP), to.group_size)
        group_rows = to.group_size // lanes
        for name, t in (self._pairs | pairs).items():
            t = t and it.of_queries(self._by_head(t))
            arguments |= {name: t, f"{name}_strides": axes(t.strides if t else ())}
        spans = [(first, first + count) for first, count in ranges(keys, MAX_INNER)]
        grids = [{name: span} for name in passes for span in spans]
        if len(spans) == 1:
            grids = [grids[0] | grids[1]]
        for n, own in enumerate(grids):
            to.groups(
                function,
                ceil_div(rows, group_rows),
                **arguments,
                **self._dropout,
                **dict.fromkeys(passes, (0, 0)) | own,
                stats=it.of_queries(self._stats),
                carried=self._reused("totals", (rows,)) if len(grids) > 1 else None,
                resumes=int(n > 0),
                shape=axes((*it.shape, 1), 1),
                rows=rows,
                keys=keys,
                lanes=lanes,
                group_rows=group_rows,
                diagonal=it.diagonal,
                scale=self.scale,
                first_score=np.int64(it.first_row * keys),
                RANK=self.q.ndim,
                TERM=f"{function}_term",
            )


def attention(to: Lowering, out: Tensor, **operands: Any) -> None:
    problem = _Problem(to, **operands)
    for it in problem.slices():
        scores = problem.dots("scores", it, problem.q, problem.k)
        problem.softmax(it, scores)
        problem.sum_over_keys(it, problem.over_queries(out), scores, problem.v, None)


def attention_grad(
    to: Lowering,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dbias: Tensor | None,
    g: Tensor,
    **operands: Any,
) -> None:
    problem = _Problem(to, **operands)
    g, dq = problem.over_queries(g), problem.over_queries(dq)
    dk, dv = problem.over_keys(dk), problem.over_keys(dv)
    for it in problem.slices():
        scores = problem.dots("scores", it, problem.q, problem.k)
        grads = problem.dots("grads", it, g, problem.v)
        problem.softmax_grad(it, scores, grads, dbias)
        problem.sum_over_keys(it, dq, grads, problem.k, problem.scale)
        problem.sum_over_queries("dk", it, dk, grads, problem.q, problem.scale)
        problem.sum_over_queries("dv", it, dv, scores, g, 1.0)


LOWERINGS = [attention, attention_grad]
