"""Runs the launches around a buffer of long rows one tile of rows after another, so that neither it
nor the buffers like it that they touch ever exist whole.

Those launches are a *region*. Forward and backward run together on a tile, if nothing that backward
reads waits for all of forward. Otherwise the region has two *stages*, and the second makes each
tile again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from graph.compile.ir import (
    Buffer,
    Trace,
    Uses,
    buffers,
    flops_of,
    relocated,
    touched,
    writes_state,
)
from graph.compile.passes.simplify import remove_dead
from graph.compile.passes.splitting import Cuts, Split, has_pieces
from graph.engines.launch import Launch, Phase
from graph.engines.memory import extent
from graph.engines.tensor import Tensor

_MOST_STAGES = 2

_Extents = dict[Buffer, tuple[int, int]]
"""The first byte that some launches touch of each buffer, and the one after the last."""


def tiled(trace: Trace, first: Tensor, cuts: Cuts) -> Trace | None:
    """None if a launch needs one of the region's buffers whole, or if `first` is tiled already."""
    code, uses = trace.instructions, Uses(trace)
    if first.buffer not in uses.writes or not (region := _find_region(code, uses, first, cuts)):
        return None
    pieces, wide = region
    tiles = range(len(cuts.starts) + 1)
    extents = [_extents([it for own in pieces.values() for it in own[tile]]) for tile in tiles]
    local = _local_to_tiles(extents)
    # A result has to exist whole, and its tiles are written where they belong.
    private = wide.difference(buffers(trace.results))
    if not private or not wide <= local:
        return None
    span = range(min(pieces), max(pieces) + 1)
    if any(writes_state(code[at]) for at in span):
        return None
    needs, stages = _dependencies(code, span, pieces, local)
    if max(stages[at] for at in pieces) >= _MOST_STAGES:
        return None

    new, placed = code[: span.start], set[int]()
    for at in span:
        if at in placed:
            continue
        if at not in pieces:
            new.append(code[at])
            placed.add(at)
            continue
        own = [member for member in sorted(pieces) if stages[member] == stages[at]]
        early = sorted(_ancestors(own, needs).difference(placed, own))
        new += [_in_phase(code[other], code[at].phase) for other in early]
        placed.update(early, own)
        again = _makers(own, code, private)
        for tile in tiles:
            launches = [
                _in_phase(it, code[at].phase, repeat=member in again)
                for member in sorted({*own, *again})
                for it in pieces[member][tile]
            ]
            new += _over_own_buffers(launches, extents[tile], private)
    return remove_dead(replace(trace, instructions=new + code[span.stop :]))


def _find_region(
    code: Sequence[Launch], uses: Uses, first: Tensor, cuts: Cuts
) -> tuple[dict[int, list[list[Launch]]], set[Buffer]] | None:
    """The pieces of its launches, by position and tile, and its buffers of long rows. It ends at
    the products, whose other operands have the short rows of the model."""
    wide, pending, pieces = {first.buffer: cuts}, [first.buffer], {}
    for buffer in pending:
        for at in (*uses.writes[buffer], *uses.reads.get(buffer, ())):
            if at in pieces or at == len(code):
                continue
            split = has_pieces(code[at]) and Split(code[at], buffer, wide[buffer])
            if not (split and split.is_possible):
                return None
            pieces[at] = split.pieces()
            for t, names in () if flops_of(code[at]) else split.operands:
                is_new = t is not None and t.buffer in uses.writes and t.buffer not in wide
                if is_new and split.has_rows(t, names) and 2 * split.row_length(t) > cuts.pitch:
                    # A launch on a slice says nothing of the other rows, as of a slice's gradient.
                    is_alike = t.buffer.nbytes == first.size * t.dtype.itemsize
                    wide[t.buffer] = cuts if is_alike else split.cuts_of(t, names)
                    pending.append(t.buffer)
    return pieces, set(wide)


def _extents(launches: Iterable[Launch]) -> _Extents:
    extents: _Extents = {}
    for t in [t for it in launches for t in (*it.outs, *it.ins) if buffers([t])]:
        low, high = extent(t)
        known = extents.get(t.buffer, (low, high))
        extents[t.buffer] = min(low, known[0]), max(high, known[1])
    return extents


def _local_to_tiles(extents: Sequence[_Extents]) -> set[Buffer]:
    """The buffers of which no two tiles touch the same part."""
    return {
        buffer
        for buffer in set[Buffer]().union(*extents)
        if all(a[1] <= b[0] for a, b in pairwise(it[buffer] for it in extents if buffer in it))
    }


def _dependencies(
    code: Sequence[Launch], span: range, members: Collection[int], local: Collection[Buffer]
) -> tuple[dict[int, list[int]], dict[int, int]]:
    """For each position, those that it must follow, and how many stages must be over before it."""
    needs: dict[int, list[int]] = {}
    stages: dict[int, int] = {}
    writers: dict[Buffer | None, list[int]] = {}  # None stands for whatever Python may change
    for at in span:
        it = code[at]
        effects = [] if has_pieces(it) else [None]
        edges = [
            (buffer, w) for buffer in (*touched(it), *effects) for w in writers.get(buffer, ())
        ]
        needs[at] = [writer for _, writer in edges]
        waits = [
            stages[writer] + (writer in members and not (at in members and buffer in local))
            for buffer, writer in edges
        ]
        stages[at] = max(waits, default=0)
        for buffer in (*buffers(it.outs), *effects):
            writers.setdefault(buffer, []).append(at)
    return needs, stages


def _ancestors(positions: Iterable[int], needs: dict[int, list[int]]) -> set[int]:
    found, pending = set[int](), [*positions]
    while pending:
        fresh = set(needs[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


def _makers(stage: Sequence[int], code: Sequence[Launch], private: Collection[Buffer]) -> set[int]:
    """The launches of an earlier stage that make the tiles which this one touches."""
    needed, makers = set[Buffer](), set[int]()
    for at in range(stage[-1], -1, -1):
        if at in stage or not needed.isdisjoint(buffers(code[at].outs)):
            needed.update(buffer for buffer in touched(code[at]) if buffer in private)
            makers.add(at)
    return makers.difference(stage)


def _in_phase(it: Launch, phase: Phase, repeat: bool = False) -> Launch:
    copy = it.with_operands(it.outs, it.ins)
    copy.phase, copy.repeat = phase, it.repeat or repeat
    return copy


def _over_own_buffers(
    launches: Sequence[Launch], extents: _Extents, private: Collection[Buffer]
) -> list[Launch]:
    places = {
        buffer: (Buffer(high - low, buffer.label), -low)
        for buffer, (low, high) in extents.items()
        if buffer in private
    }
    return [relocated(it, places) for it in launches]
