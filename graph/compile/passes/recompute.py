"""Trades time for memory: drops a forward value after its use there, and makes it again later.

The same launch on the same inputs gives the same bits, dropout included.
"""

from __future__ import annotations

from bisect import bisect_right, insort
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from heapq import heappop, heappush
from math import inf
from typing import Any, NamedTuple

import numpy as np

from graph.compile.ir import (
    HOST,
    Buffer,
    Trace,
    Uses,
    buffers,
    bytes_moved,
    flops_of,
    is_elementwise,
    is_pure,
    lasting,
    moved,
    renamed,
    touched,
)
from graph.compile.passes.simplify import remove_dead
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Phase

_MAX_CHAIN = 4  # maps that count as one pass, as batch norm, a residual and relu do
_MAX_RECIPE = 64  # instructions that one value may need
_FLOPS_PER_BYTE = 6  # a core multiplies about six times as fast as it streams memory
_CUTS_TO_ZERO = 32  # one cut drops about one part in this many of the peak


def cost_of(it: Launch) -> float:
    """Its time, in that of moving a byte."""
    return bytes_moved(it) + flops_of(it) / _FLOPS_PER_BYTE


class _Writer(NamedTuple):
    """A launch that may be repeated."""

    launch: Launch
    at: int
    until: float
    """The next write to lasting state that it reads."""
    cost: float
    ins: list[Buffer]


class _Edit(NamedTuple):
    dropped: Collection[Buffer]
    again: dict[Buffer, Buffer]
    """The buffer that now stands for each value that was made again."""
    last_uses: dict[Buffer, int]


class Recomputer:
    """Edits a trace. A *cut* is the point just after a position, which values may skip over.

    A repeated launch shares the position of the instruction that needs it. So no position moves,
    and an edit takes time for what it changes, and not for the length of the trace.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, code, uses = trace, trace.instructions, Uses(trace)
        self._code = [[it] for it in code]
        self._reads = uses.reads
        self._state_writes: dict[Any, list[int]] = {}
        for at, it in enumerate(code):
            for state in lasting(it.outs):
                self._state_writes.setdefault(state, []).append(at)
        # A custom node may hold on to the memory that it was shown.
        self._fixed = {b for it in code if it.kernel == HOST for b in touched(it)}
        self._fixed.update(buffers(trace.results))
        self._writers: dict[Buffer, _Writer] = {}
        for at, it in enumerate(code):
            whole = all(uses.only_writer(out) == at for out in buffers(it.outs))
            if whole and (it.phase is Phase.FORWARD or it.repeat) and is_pure(it):
                self._add_writer(it, at, cost_of(it))

    def trace(self) -> Trace:
        code = [it for launches in self._code for it in launches]
        return remove_dead(replace(self._trace, instructions=code))

    def drop_cheap(self, cut: int, least_bytes: int) -> None:
        """Drops the values that one pass over memory can make again, from others that are kept."""
        dropped: set[Buffer] = set()
        for buffer, writer, when in sorted(self._idle(cut), key=lambda idle: idle[1].at):
            worth = KERNELS[writer.launch.kernel].cheap_to_repeat and buffer.nbytes >= least_bytes
            if worth and self._in_one_pass(writer, when, dropped):
                dropped.add(buffer)
        self._drop(cut, dropped)

    def lower(self, live: np.ndarray, fused: Mapping[int, Launch], cuts: int) -> bool:
        """Makes up to this many cuts, each at the highest point of `live`: the bytes in use at each
        position. `fused` has what the plan launches at each. Returns whether it dropped anything.

        It keeps `live` up to date but for the temporaries of repeated launches. Only a new plan
        tells what those take, after fusion."""
        changed = False
        for _ in range(cuts):
            cut, peak = int(live.argmax()), int(live.max())
            busy = touched(fused[cut]) if cut in fused else []
            if not (dropped := self._best(cut, peak // _CUTS_TO_ZERO + 1, busy)):
                break
            for buffer, old in self._drop(cut, dropped).items():
                live[old + 1 :] += buffer.footprint
                live[self._last_use(buffer) + 1 :] -= buffer.footprint
            changed = True
        return changed

    def _add_writer(self, it: Launch, at: int, cost: float) -> None:
        writes = [write for state in lasting(it.ins) for write in self._state_writes.get(state, ())]
        until = min([write for write in writes if write >= at], default=inf)
        writer = _Writer(it, at, until, cost, buffers(it.ins))
        self._writers.update(dict.fromkeys(buffers(it.outs), writer))

    def _writer(self, buffer: Buffer, when: int) -> _Writer | None:
        """The launch that can make it again just before position `when`."""
        writer = self._writers.get(buffer)
        return writer if writer and when <= writer.until and buffer not in self._fixed else None

    def _last_use(self, buffer: Buffer) -> int:
        return reads[-1] if (reads := self._reads.get(buffer)) else self._writers[buffer].at

    def _idle(
        self, cut: int, busy: Collection[Buffer] = ()
    ) -> Iterator[tuple[Buffer, _Writer, int]]:
        """Values that wait across the cut, each with its writer and its next read."""
        busy = {*busy, *[buffer for it in self._code[cut] for buffer in touched(it)]}
        for buffer, reads in self._reads.items():
            if reads and reads[-1] > cut and buffer not in busy:
                when = reads[bisect_right(reads, cut)]
                if (writer := self._writer(buffer, when)) and writer.at <= cut:
                    yield buffer, writer, when

    def _in_one_pass(self, writer: _Writer, when: int, dropped: Collection[Buffer]) -> bool:
        """Whether what it reads is there at `when`, or comes of a few maps that fuse with it."""
        chain = [writer]
        for it in chain:
            for buffer in it.ins:
                if self._last_use(buffer) >= when and buffer not in dropped:
                    continue
                source = None if buffer in dropped else self._writer(buffer, when)
                if source is None or len(chain) == _MAX_CHAIN:
                    return False
                if not (is_elementwise(it.launch) and is_elementwise(source.launch)):
                    return False
                chain.append(source)
        return True

    def _best(self, cut: int, wanted: int, busy: Collection[Buffer]) -> set[Buffer]:
        """About `wanted` bytes of the values that save most for their time. Dropping one value can
        make another dearer to recompute, so callers ask for a little at a time and look again."""
        offers = []
        for buffer, writer, when in self._idle(cut, busy):
            cost, held = self._recipe(writer, cut, when)
            if (saved := buffer.footprint - held) > 0 and cost < inf:
                offers.append((cost / saved, when, saved, buffer))
        offers.sort(key=lambda offer: (offer[0], -offer[1]))
        dropped: set[Buffer] = set()
        for rate, _, saved, buffer in offers:
            if wanted <= 0 or rate > 2 * offers[0][0]:
                break
            dropped.add(buffer)
            wanted -= saved
        return dropped

    def _recipe(self, writer: _Writer, cut: int, when: int) -> tuple[float, int]:
        """The time to run a writer at `when`, with whatever it needs that is dead by then; and the
        bytes that would have to wait across the cut for it."""
        pending, seen, cost, held = [writer], {writer.launch}, 0.0, 0
        while pending:
            it = pending.pop()
            cost += it.cost
            for buffer in it.ins:
                if (last := self._reads[buffer][-1]) >= when:
                    continue
                if (source := self._writer(buffer, when)) is None:
                    held += buffer.footprint * (last < cut)
                elif source.launch not in seen:
                    seen.add(source.launch)
                    pending.append(source)
            if len(seen) > _MAX_RECIPE:
                return inf, 0
        return cost, held

    def _drop(self, cut: int, dropped: Collection[Buffer]) -> dict[Buffer, int]:
        """Makes these values again, each just before its next read. Returns the old last use of
        each buffer whose life may have changed."""
        edit, done = _Edit(dropped, {}, {}), cut
        positions = sorted(when for buffer in dropped for when in self._reads[buffer])
        while positions and (when := heappop(positions)) < len(self._code):
            if when <= done:
                continue
            old, self._code[when], done = self._code[when], [], when
            for it in old:
                for remade in self._remake_inputs(it, when, edit):
                    for read in self._reads.get(remade, ()):
                        heappush(positions, read)
                for buffer in buffers(it.ins):
                    self._old_last_use(buffer, edit)
                    self._reads[buffer].remove(when)
                writer = next(filter(None, map(self._writers.get, buffers(it.outs))), None)
                self._append(renamed(it, edit.again), when, writer, edit)
        return edit.last_uses

    def _remake_inputs(self, it: Launch, when: int, edit: _Edit) -> list[Buffer]:
        """Appends the launches that make what it reads and lacks. Returns all that they replace."""

        def missing(buffer: Buffer) -> _Writer | None:
            gone = buffer in edit.dropped or self._old_last_use(buffer, edit) < when
            return self._writer(buffer, when) if gone and buffer not in edit.again else None

        pending = buffers(it.ins)
        remade: list[Buffer] = []
        while pending:
            if (writer := missing(pending[-1])) is None:
                pending.pop()
            elif first := [buffer for buffer in writer.ins if missing(buffer)]:
                pending += first
            else:
                outs = buffers(writer.launch.outs)
                fresh = {b: Buffer(b.nbytes, b.label, original=b.original or b) for b in outs}
                self._append(_repeated(writer.launch, fresh, edit.again), when, writer, edit)
                edit.again.update(fresh)
                remade += fresh
        return remade

    def _append(self, it: Launch, when: int, like: _Writer | None, edit: _Edit) -> None:
        self._code[when].append(it)
        for buffer in buffers(it.ins):
            self._old_last_use(buffer, edit)
            insort(self._reads.setdefault(buffer, []), when)
        if like is not None:
            self._add_writer(it, when, like.cost)

    def _old_last_use(self, buffer: Buffer, edit: _Edit) -> int:
        """Its last use before this edit. Call it before the buffer's reads change."""
        if buffer not in edit.last_uses:
            edit.last_uses[buffer] = self._last_use(buffer)
        return edit.last_uses[buffer]


def _repeated(it: Launch, outs: dict[Buffer, Buffer], ins: dict[Buffer, Buffer]) -> Launch:
    copy = it.with_operands(moved(it.outs, outs), moved(it.ins, ins))
    copy.phase, copy.repeat, copy.checked = Phase.BACKWARD, True, True
    return copy
