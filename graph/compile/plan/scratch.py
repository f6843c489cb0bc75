"""Gives each launch its scratch, and with that its threads and its instruction set.

Scratch grows with the threads, and no result depends on them. So where memory is short, a launch
runs on as many threads as it has room for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf

import numpy as np

from graph.compile.ir import ALIGNMENT, LOOP, Buffer, Trace, buffers, has_only_kernels
from graph.compile.plan.placement import widest_gap
from graph.engines.base import Engine
from graph.engines.dtypes import BOOL
from graph.engines.launch import Launch, Machine
from graph.engines.tensor import Tensor


def on_one_thread(machine: Machine) -> Machine:
    threads, isa = machine
    return threads and 1, isa


def with_scratch(
    trace: Trace, engine: Engine, machine: Machine, rooms: Sequence[float] | None = None
) -> Trace:
    """`rooms` has the most bytes that each instruction's scratch should take."""
    code = trace.instructions
    pairs = zip(code, [inf] * len(code) if rooms is None else rooms)
    return replace(trace, instructions=[sized(it, engine, machine, room) for it, room in pairs])


def with_scratch_in_gaps(
    trace: Trace, offsets: Mapping[Buffer, int], engine: Engine, machine: Machine, end: int
) -> tuple[Trace, dict[Buffer, int]]:
    """Moves each scratch to the widest gap below `end` that the other buffers leave at its launch,
    with the threads that fit there. That is never narrower than where it was."""
    spans, code = trace.lifetimes(), []
    scratches = set(buffers([it.scratch for it in trace.instructions]))
    placed = {buffer: offsets[buffer] for buffer in spans if buffer not in scratches}
    rows = [(start, it.footprint, *spans[it]) for it, start in placed.items() if it.nbytes]
    starts, sizes, firsts, lasts = np.array(rows, np.int64).reshape(-1, 4).T
    for at, it in enumerate(trace.instructions):
        live = (firsts <= at) & (at <= lasts)
        start, size = widest_gap(starts[live], sizes[live], end - end % ALIGNMENT)
        code.append(it := sized(it, engine, machine, size))
        placed |= dict.fromkeys(buffers([it.scratch]), start)
    return replace(trace, instructions=code), placed


def sized(it: Launch, engine: Engine, machine: Machine, room: float = inf) -> Launch:
    """A copy on the most threads whose scratch fits in `room`, or else on one. The launches of a
    loop's body share the loop's scratch, and each takes the threads that fit in it."""
    if not has_only_kernels(it):
        return it
    it = it.with_operands(it.outs, it.ins)
    threads, isa = it.machine = machine
    if it.kernel == LOOP:
        body = [sized(inner, engine, machine, room) for inner in it.params[0].body.launches]
        nbytes = max(map(scratch_size, body), default=0)
    else:
        while (nbytes := engine.scratch_bytes(it)) > room and threads and threads > 1:
            threads -= 1
            it.machine = threads, isa
    if nbytes:
        it.scratch = Tensor(Buffer(nbytes, f"{it.label} scratch"), 0, (nbytes,), (1,), BOOL)
    return it


def scratch_size(it: Launch) -> int:
    return 0 if it.scratch is None else it.scratch.buffer.footprint
