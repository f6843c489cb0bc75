"""Moves instructions up to the earliest point that their operands allow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter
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
    firsts, names = {run[0]: run for run in runs}, aliases(code[start:])
    # An instruction's slot is the position of the last one before it that stays, or its own.
    slots = list(range(start))
    last_write: dict[Any, int] = {}
    last_use: dict[Any, int] = {}
    floor = start - 1
    while (slot := len(slots)) < len(code):
        run = firsts.get(code[slot])
        reads, writes = accesses(run or (code[slot],), names)
        if run:
            waits = [last_write.get(it, floor) for it in reads]
            slot = max([floor, *waits, *[last_use.get(it, floor) for it in writes]])
            floor = slot if in_order else floor
        for it in reads:
            if last_use.get(it, -1) < slot:
                last_use[it] = slot
        for it in writes:
            last_use[it] = last_write[it] = slot
        slots += [slot] * len(run) if run else [slot]
    return [code[at] for at in sorted(range(len(code)), key=slots.__getitem__)]


def aliases(code: Sequence[Launch]) -> dict[Any, Any]:
    """For each lasting buffer that overlaps others, the first of them. Two may lie over one tensor
    of PyTorch's, as a parameter and a detached view of it do."""
    states = set(lasting([t for it in code for t in (*it.outs, *it.ins)]))
    names: dict[Any, Any] = {}
    first, end = None, 0
    for state in sorted(states, key=attrgetter("ptr")):
        if state.ptr < end:
            names[state] = first
            end = max(end, state.ptr + state.nbytes)
        else:
            first, end = state, state.ptr + state.nbytes
    return names


def accesses(run: Sequence[Launch], names: dict[Any, Any]) -> tuple[list[Any], list[Any]]:
    """The buffers that these instructions read, and those that they write, under the `names` of
    their aliases. Python may write whatever it is given."""
    reads: list[Any] = []
    writes: list[Any] = []
    for it in run:
        given = writes if it.kernel == HOST else reads
        for found, operands in (given, it.ins), (writes, (*it.outs, it.scratch)):
            for t in operands:
                if isinstance(t, Tensor):
                    found.append(names.get(t.buffer, t.buffer))
    return reads, writes
