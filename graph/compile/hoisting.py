"""Moves instructions up to the earliest point that their operands allow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from graph.compile.ir import HOST, buffers, lasting
from graph.engines.launch import Launch


def hoisted(
    code: Sequence[Launch], runs: Iterable[Sequence[Launch]], start: int = 0, in_order: bool = False
) -> list[Launch]:
    """Each run is one or more neighbours in `code`, which move together. It goes up to the last
    instruction that writes what it touches, or reads what it writes, but passes none of the first
    `start`. With `in_order`, it passes no other run either."""
    firsts, aliases = {run[0]: run for run in runs}, _aliases(code)
    # An instruction's slot is the position of the last one before it that stays, or its own.
    slots: list[int] = []
    last_write: dict[Any, int] = {}
    last_use: dict[Any, int] = {}
    floor = start - 1
    while (slot := len(slots)) < len(code):
        run = firsts.get(code[slot], code[slot : slot + 1])
        reads, writes = _accesses(run, aliases)
        if run[0] in firsts and slot > floor:
            waits = [last_write.get(it, floor) for it in reads]
            slot = max([floor, *waits, *[last_use.get(it, floor) for it in writes]])
            floor = slot if in_order else floor
        last_write.update(dict.fromkeys(writes, slot))
        last_use.update({it: max(slot, last_use.get(it, slot)) for it in (*reads, *writes)})
        slots += [slot] * len(run)
    return [code[at] for at in sorted(range(len(code)), key=slots.__getitem__)]


def _accesses(run: Sequence[Launch], aliases: dict[Any, Any]) -> tuple[list[Any], list[Any]]:
    """The memory that it reads, and that it writes. Python may write whatever it is given."""
    ins = [t for it in run for t in it.ins]
    outs = [t for it in run for t in (*it.outs, it.scratch, *(it.ins if it.kernel == HOST else ()))]
    reads, writes = [[*buffers(own), *map(aliases.get, lasting(own))] for own in (ins, outs)]
    return reads, writes


def _aliases(code: Sequence[Launch]) -> dict[Any, Any]:
    """For each lasting buffer, the first of those that it overlaps. Two may lie over one tensor of
    PyTorch's, as a parameter and a detached view of it do."""
    states = {state for it in code for state in lasting((*it.outs, *it.ins))}
    aliases, first, end = {}, None, 0
    for state in sorted(states, key=lambda state: state.ptr):
        first = aliases[state] = first if state.ptr < end else state
        end = max(end, state.ptr + state.nbytes)
    return aliases
