"""Attention and its gradients. The tuples here fill the structs of csrc/cuda/attention*."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graph.engines.cuda.forms import is_wide
from graph.engines.cuda.lowering import WARPS, Lowering, floats_of
from graph.engines.dtypes import BOOL
from graph.engines.gpu.lowering import ceil_div
from graph.engines.gpu.slices import SLICE_SCORES, row_major_slices
from graph.engines.tensor import Tensor

TILES = (64, 32)
_QUAD = 4  # a thread has this many rows and columns of a tile


class _Sequence(NamedTuple):
    data: tuple[Any, ...] = floats_of(None)
    batch_stride: int = 0
    time_stride: int = 0
    head_stride: int = 0
    dim: int = 0
    group: int = 1
    wide: bool = False
    scale: float = 1.0


class _Slice(NamedTuple):
    first_head: int
    heads: int
    first_query: int
    queries: int
    tile: int
    query_tiles: int
    key_tiles: int
    seen: Tensor | None = None


class _Sums(NamedTuple):
    blocks: int = 0
    over_queries: bool = False
    members: int = 1
    normalizes: bool = False
    weights: Tensor | None = None
    values: _Sequence = _Sequence()
    result: _Sequence = _Sequence()
    carried: _Sequence = _Sequence()


def _sequence(t: Tensor, heads: int, group: int = 1, scale: float = 1.0) -> _Sequence:
    dim = t.shape[2] // heads
    wide = dim % _QUAD == 0 and is_wide(t, -1, _QUAD)
    return _Sequence(floats_of(t), t.strides[0], t.strides[1], dim, dim, group, wide, float(scale))


def _strides(t: Tensor | None) -> tuple[int, ...]:
    return (0,) * 4 if t is None else t.strides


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
        self.to, self.dtype, self.group = to, stats.dtype, heads // kv_heads
        self.all_heads, self.queries, self.keys = q.shape[0] * heads, q.shape[1], k.shape[1]
        self.q = _sequence(q, heads, scale=scale)
        self.k, self.v = (_sequence(t, kv_heads, self.group) for t in (k, v))
        pairs = (mask, _strides(mask)), (floats_of(bias), _strides(bias))
        self.struct = stats, *pairs, key, heads, self.queries, self.keys, causal, stream, p

    def _parts(self) -> Iterator[tuple[int, int, int, int]]:
        """For each slice: its first head, its count of heads, its first query and its count of
        queries. They come in the order of the sums of dk and dv."""
        rows = SLICE_SCORES // max(ceil_div(self.keys, TILES[0]) * TILES[0], 1)
        shape = self.all_heads // self.group, self.group, self.queries
        for groups, members, queries in row_major_slices(shape, rows, TILES[0]):
            if heads := groups[1] * members[1]:
                yield groups[0] * self.group + members[0], heads, *queries

    def slices(self, products: int, widths: Sequence[int]) -> tuple[list[_Slice], list[Tensor]]:
        """The slices, and scratch for each product's scores. The tile is the largest that is
        mostly used, and gives each multiprocessor two blocks of scores and two of the results,
        which have these widths."""
        parts = list(self._parts())
        _, heads, _, queries = parts[0] if parts else (0, 0, 0, 0)  # the first is the largest
        for tile in TILES:
            rows, key_tiles = heads * ceil_div(queries, tile), ceil_div(self.keys, tile)
            columns = min(products * key_tiles, sum(ceil_div(width, tile) for width in widths))
            mostly_used = 2 * min(queries, self.keys, max(widths)) > tile
            if rows * columns >= 2 * self.to.multiprocessors and mostly_used:
                break
        shape = heads, queries, key_tiles * tile
        scores = [self.to.scratch(shape, self.dtype) for _ in range(products)]
        seen = self.to.scratch((rows, key_tiles), BOOL)
        return [_Slice(*it, tile, ceil_div(it[3], tile), key_tiles, seen) for it in parts], scores

    def add(self, kernel: str, blocks: int, part: _Slice, *arguments: Any) -> None:
        self.to.blocks(kernel, self.dtype, blocks, self.struct, part, *arguments)

    def _tiles(self, kernel: str, blocks: int, part: _Slice, listed: tuple[Any, ...]) -> None:
        name, side = f"attention_products.attention_{kernel}", part.tile // _QUAD
        self.to.blocks(name, self.dtype, blocks, self.struct, part, listed, threads=side * side)

    def dots(self, part: _Slice, *products: tuple[Tensor, _Sequence, _Sequence]) -> None:
        blocks = len(products) * part.heads * part.query_tiles * part.key_tiles
        self._tiles("dots", blocks, part, (*products, products[0])[:2])

    def rows(self, kernel: str, part: _Slice, *arguments: Any) -> None:
        self.add(kernel, part.heads * ceil_div(part.queries, WARPS), part, *arguments)

    def sums(self, part: _Slice, *products: _Sums) -> None:
        listed = []
        for it in products:
            tiles = part.key_tiles if it.over_queries else part.query_tiles
            blocks = part.heads // it.members * tiles * ceil_div(it.result.dim, part.tile)
            listed.append(it._replace(blocks=blocks))
        blocks, padded = sum(it.blocks for it in listed), (*listed, _Sums(), _Sums())[:3]
        self._tiles("sums", blocks, part, padded)


def attention(to: Lowering, out: Tensor, heads: int, **rest: Any) -> None:
    it, result = _Problem(to, heads=heads, **rest), _sequence(out, heads)
    slices, (scores,) = it.slices(1, [result.dim])
    for part in slices:
        if it.queries == 1:
            operands = scores, it.q, it.k, it.v, result
            it.add("attention.attention_one_query", part.heads, part, *operands)
            continue
        it.dots(part, (scores, it.q, it.k))
        it.rows("attention.attention_softmax", part, scores)
        it.sums(part, _Sums(normalizes=True, weights=scores, values=it.v, result=result))


def attention_grad(
    to: Lowering,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dbias: Tensor | None,
    g: Tensor,
    heads: int,
    kv_heads: int,
    **rest: Any,
) -> None:
    it = _Problem(to, heads=heads, kv_heads=kv_heads, **rest)
    upstream, query_grad = _sequence(g, heads), _sequence(dq, heads, scale=it.q.scale)
    key_grads = [_sequence(t, kv_heads, it.group) for t in (dk, dv)]
    slices, (scores, grads) = it.slices(2, [it.q.dim, it.k.dim, it.v.dim])

    # Where a group takes several slices, its dk and dv wait in scratch, and are rounded only once.
    carries = [_Sequence(), _Sequence()]
    if any(part.heads < it.group or part.queries < it.queries for part in slices):
        waiting = [to.scratch((1, it.keys, grad.dim), it.dtype) for grad in key_grads]
        carries = [_sequence(t, 1)._replace(batch_stride=0, head_stride=0) for t in waiting]

    for part in slices:
        it.dots(part, (scores, it.q, it.k), (grads, upstream, it.v))
        it.rows("attention.attention_softmax_grad", part, scores, grads, (dbias, _strides(dbias)))
        starts = part.first_head % it.group == 0 and part.first_query == 0
        last_head = (part.first_head + part.heads) % it.group == 0
        ends = last_head and part.first_query + part.queries == it.queries
        sums = [_Sums(weights=grads, values=it.k, result=query_grad)]
        for weights, values, grad, carry in zip(
            (grads, scores), (it.q, upstream), key_grads, carries
        ):
            members, result = min(it.group, part.heads), grad if ends else carry
            carried = _Sequence() if starts else carry
            sums.append(_Sums(0, True, members, False, weights, values, result, carried))
        it.sums(part, *sums)


LOWERINGS = [attention, attention_grad]
