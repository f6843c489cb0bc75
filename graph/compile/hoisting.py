"""Moves instructions up to the earliest point that their operands allow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from graph.compile.ir import HOST, lasting
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor


def hoisted(
    code: Sequence[Launch], runs: Iterable[Sequence[Launch]], start: int = 0, in_order: bool = False
) -> list[Launch]:
    """Each run is one or more neighbours in `code`, which move together. It goes up to the last
    instruction that writes what it touches, or reads what it writes, but passes none of the first
    `start`. With `in_order`, it passes no other run either."""
    firsts, accesses = {run[0]: run for run in runs}, Accesses(code[start:])
    # An instruction's slot is the position of the last one before it that stays, or its own.
    slots = list(range(start))
    last_write: dict[Any, int] = {}
    last_use: dict[Any, int] = {}
    floor = start - 1
    while (slot := len(slots)) < len(code):
        run = firsts.get(code[slot], code[slot : slot + 1])
        reads, writes = accesses.of(run)
        if run[0] in firsts:
            waits = [last_write.get(it, floor) for it in reads]
            slot = max([floor, *waits, *[last_use.get(it, floor) for it in writes]])
            floor = slot if in_order else floor
        last_write.update(dict.fromkeys(writes, slot))
        last_use.update({it: max(slot, last_use.get(it, slot)) for it in (*reads, *writes)})
        slots += [slot] * len(run)
    return [code[at] for at in sorted(range(len(code)), key=slots.__getitem__)]


class Accesses:
    """Names the memory that some code uses. Lasting buffers that overlap get one name: two may lie
    over one tensor of PyTorch's, as a parameter and a detached view of it do."""

    def __init__(self, code: Sequence[Launch]) -> None:
        states = set(lasting([t for it in code for t in (*it.outs, *it.ins)]))
        self._names: dict[Any, Any] = {}
        first, end = None, 0
        for state in sorted(states, key=lambda state: state.ptr):
            first = self._names[state] = first if state.ptr < end else state
            end = max(end, state.ptr + state.nbytes)

    def of(self, run: Sequence[Launch]) -> tuple[list[Any], list[Any]]:
        """What these instructions read, and what they write. Python may write all it is given."""
        ins: list[Any] = []
        outs: list[Any] = []
        for it in run:
            (outs if it.kernel == HOST else ins).extend(it.ins)
            outs += (*it.outs, it.scratch)
        return self._named(ins), self._named(outs)

    def _named(self, operands: list[Any]) -> list[Any]:
        return [self._names.get(t.buffer, t.buffer) for t in operands if isinstance(t, Tensor)]
