"""Trades memory back for time: keeps a value that was to be made again, where there is room for it.

The search for a budget only ever drops values. Once it has a plan that fits, many of its earlier
choices are needless, since later ones have lowered the same peaks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from graph.compile.ir import Buffer, Trace, Uses, buffers, renamed
from graph.compile.passes.recompute import cost_of


class _Offer(NamedTuple):
    """What it takes to do without one repeated launch."""

    kept: dict[Buffer, Buffer]
    """For each of its results, an earlier buffer with the same value."""
    needless: set[int]
    """Its position, and those of the repeated launches that only it needs."""


class Keeper:
    """`live` has the bytes in use at each position of the trace, once that is planned. `freed` has
    the position after which the plan frees a buffer, unless fusion has left it out."""

    def __init__(self, trace: Trace, live: np.ndarray, freed: Mapping[Buffer, float]) -> None:
        self._trace, self._live, self._freed = trace, live.copy(), dict(freed)
        self._code = dict(enumerate(trace.instructions))
        uses = Uses(trace)
        self._reads, self._writers = uses.reads, {b: at[0] for b, at in uses.writes.items()}
        self._copies: dict[Buffer, list[Buffer]] = {}
        for buffer in self._writers:
            self._copies.setdefault(buffer.original or buffer, []).append(buffer)
        repeats = {at for buffer, at in self._writers.items() if buffer.original}
        self._costs = {at: cost_of(self._code[at]) for at in sorted(repeats)}

    def trace(self, level: int) -> Trace | None:
        """One with fewer repeats, whose plan should have no more than `level` bytes live. It keeps
        first the values that save most time for their size."""
        for at in sorted(self._costs, key=self._worth, reverse=True):
            if (offer := self._offer(at)) and (live := self._after(at, offer, level)) is not None:
                self._live = live
                self._accept(offer)
        code = [*self._code.values()]
        shorter = len(code) < len(self._trace.instructions)
        return replace(self._trace, instructions=code) if shorter else None

    def _worth(self, at: int) -> float:
        if not (offer := self._offer(at)):
            return 0.0
        saved = sum(self._costs[needless] for needless in offer.needless)
        return saved / max(sum(it.footprint for it in offer.kept), 1)

    def _last_use(self, buffer: Buffer) -> int:
        return max(self._reads.get(buffer) or [self._writers[buffer]])

    def _offer(self, at: int) -> _Offer | None:
        if at not in self._code:
            return None
        kept = {}
        for buffer in filter(self._reads.get, buffers(self._code[at].outs)):
            copies = self._copies[buffer.original or buffer]
            earlier = [
                it for it in copies if (made := self._writers[it]) < at and made in self._code
            ]
            if not earlier:
                return None
            kept[buffer] = max(earlier, key=self._last_use)
        needless, pending = {at}, buffers(self._code[at].ins)
        while pending:
            writer = self._writers.get(pending.pop())
            if writer in self._costs and writer not in needless:
                it = self._code[writer]
                if all(needless.issuperset(self._reads.get(out, ())) for out in buffers(it.outs)):
                    needless.add(writer)
                    pending += buffers(it.ins)
        return _Offer(kept, needless)

    def _after(self, at: int, offer: _Offer, level: int) -> np.ndarray | None:
        """The live bytes with that offer, unless it raises some above the level."""
        live, first = self._live.copy(), at
        for buffer in offer.kept.values():
            last = self._last_use(buffer)
            start = last + (self._freed.get(buffer, inf) <= last)
            live[start:at] += buffer.footprint
            first = min(first, start)
        live[[*offer.needless - {at}]] = np.iinfo(live.dtype).min
        return live if live[first:at].max(initial=0) <= level else None

    def _accept(self, offer: _Offer) -> None:
        for at in offer.needless:
            for buffer in buffers(self._code.pop(at).ins):
                self._reads[buffer].remove(at)
        for buffer, earlier in offer.kept.items():
            for at in (reads := self._reads.pop(buffer)):
                self._code[at] = renamed(self._code[at], offer.kept)
            self._reads.setdefault(earlier, []).extend(reads)
            self._freed[earlier] = self._freed.get(buffer, inf)
