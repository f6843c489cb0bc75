"""Trades time for memory: drops a forward value after its use there, and makes it again later.

The same launch on the same inputs gives the same bits, dropout included.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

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
from graph.compile.simplify import remove_dead
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Phase

_MAX_CHAIN = 4  # maps that count as one pass, as batch norm, a residual and relu do
_MAX_RECIPE = 64  # instructions that one value may need
_FLOPS_PER_BYTE = 6  # a core multiplies about six times as fast as it streams memory


class Cut:
    """A point of a trace, just after instruction `at`, and the values that could skip over it."""

    def __init__(self, trace: Trace, at: int) -> None:
        self._trace, self._at = trace, at
        self._uses = Uses(trace)
        code = trace.instructions
        # A custom node may hold on to the memory that it was shown.
        self._fixed = {b for it in code if it.kernel == HOST for b in touched(it)}
        self._fixed.update(buffers(trace.results))
        self._state_writes: dict[Any, list[int]] = {}
        for position, it in enumerate(code):
            for state in lasting(it.outs):
                self._state_writes.setdefault(state, []).append(position)

    def _writer(self, buffer: Buffer, when: int) -> Launch | None:
        """The instruction that can make it again just before instruction `when`."""
        at = self._uses.only_writer(buffer)
        if at is None or at > self._at or buffer in self._fixed:
            return None
        it = self._trace.instructions[at]
        for state in lasting(it.ins):
            if any(at < write < when for write in self._state_writes.get(state, ())):
                return None
        whole = all(self._uses.only_writer(out) == at for out in buffers(it.outs))
        return it if whole and is_pure(it) and (it.phase is Phase.FORWARD or it.repeat) else None

    def _idle(self) -> Iterator[tuple[Buffer, Launch, int]]:
        """Values that wait across the cut, each with its writer and its next read."""
        busy = set(touched(self._trace.instructions[self._at]))
        for buffer, reads in self._uses.reads.items():
            if reads[-1] > self._at and buffer not in busy:
                when = reads[bisect_right(reads, self._at)]
                if writer := self._writer(buffer, when):
                    yield buffer, writer, when

    def _is_live(self, buffer: Buffer, when: int, dropped: Collection[Buffer]) -> bool:
        return self._uses.reads[buffer][-1] >= when and buffer not in dropped

    def cheap(self, least_bytes: int) -> set[Buffer]:
        """Values that one pass over memory can make again, from others that are kept anyway."""
        dropped: set[Buffer] = set()
        for buffer, writer, when in sorted(self._idle(), key=lambda c: self._uses.writes[c[0]]):
            worth = KERNELS[writer.kernel].cheap_to_repeat and buffer.nbytes >= least_bytes
            if worth and self._in_one_pass(writer, when, dropped):
                dropped.add(buffer)
        return dropped

    def _in_one_pass(self, writer: Launch, when: int, dropped: Collection[Buffer]) -> bool:
        """Whether what it reads is there at `when`, or comes of a few maps that fuse with it."""
        chain = [writer]
        for it in chain:
            for buffer in buffers(it.ins):
                if self._is_live(buffer, when, dropped):
                    continue
                source = None if buffer in dropped else self._writer(buffer, when)
                if source is None or len(chain) == _MAX_CHAIN:
                    return False
                if not (is_elementwise(it) and is_elementwise(source)):
                    return False
                chain.append(source)
        return True

    def best(self, wanted: int, useful: int) -> set[Buffer]:
        """About `wanted` bytes of the values that save most for their time, where saving more than
        `useful` counts for nothing.

        Dropping one value can make another dearer to recompute, so callers ask for a little at a
        time and then look again."""
        offers = []
        for buffer, writer, when in self._idle():
            cost, held = self._recipe(writer, when)
            if (saved := buffer.footprint - held) > 0 and cost < float("inf"):
                offers.append((cost / min(saved, useful), when, saved, buffer))
        offers.sort(key=lambda offer: (offer[0], -offer[1]))
        dropped: set[Buffer] = set()
        for rate, _, saved, buffer in offers:
            if wanted <= 0 or rate > 2 * offers[0][0]:
                break
            dropped.add(buffer)
            wanted -= saved
        return dropped

    def _recipe(self, writer: Launch, when: int) -> tuple[float, int]:
        """The time to run a writer at `when`, with whatever it needs that is dead by then; and the
        bytes that would have to wait across the cut for it."""
        pending, seen, cost, held = [writer], {writer}, 0.0, 0
        while pending:
            it = pending.pop()
            cost += bytes_moved(it) + flops_of(it) / _FLOPS_PER_BYTE
            for buffer in buffers(it.ins):
                if self._is_live(buffer, when, ()):
                    continue
                if (source := self._writer(buffer, when)) is None:
                    held += buffer.footprint * (self._uses.reads[buffer][-1] < self._at)
                elif source not in seen:
                    seen.add(source)
                    pending.append(source)
            if len(seen) > _MAX_RECIPE:
                return float("inf"), 0
        return cost, held

    def without(self, dropped: Collection[Buffer]) -> Trace:
        """The trace with these values made again, each just before its next read."""
        old = self._trace.instructions
        code = old[: self._at + 1]
        again: dict[Buffer, Buffer] = {}

        def missing(buffer: Buffer, when: int) -> Launch | None:
            absent = buffer not in again and not self._is_live(buffer, when, dropped)
            return self._writer(buffer, when) if absent else None

        for when in range(self._at + 1, len(old)):
            pending = list(buffers(old[when].ins))
            while pending:
                if (writer := missing(pending[-1], when)) is None:
                    pending.pop()
                elif first := [b for b in buffers(writer.ins) if missing(b, when)]:
                    pending += first
                else:
                    fresh = {b: Buffer(b.nbytes, b.label) for b in buffers(writer.outs)}
                    outs, ins = moved(writer.outs, fresh), moved(writer.ins, again)
                    code.append(
                        replace(writer, outs=outs, ins=ins, phase=Phase.BACKWARD, repeat=True)
                    )
                    again.update(fresh)
            code.append(renamed(old[when], again))
        return remove_dead(replace(self._trace, instructions=code))
