"""Updates each parameter as soon as backward is done with it, so that its gradient is still in
cache, and the next one can take its memory.

It runs after recomputation and fusion, and moves an update no higher than the last launch that
reads the old weights. A step that clips needs no rule of its own: each update reads the norm of all
gradients, and so stays where it is. Nor does any update pass an instruction that can fail.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from graph.compile.failures import can_fail
from graph.compile.hoisting import Accesses, hoisted
from graph.compile.ir import Trace, buffers, flops_of, is_kernel
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Phase

# Gradients wait until they have this many bytes together, so that small ones share a launch.
_BUCKET_BYTES = 256 << 10

_Pieces = dict[Launch, tuple[Launch, int]]
"""For a launch on one repeat of a separable launch's arguments: that launch, and which repeat."""


def with_early_updates(trace: Trace) -> Trace:
    code = trace.instructions
    updates = [it for it in code if it.phase is Phase.UPDATE]
    if _bytes_read(updates) < 2 * _BUCKET_BYTES:
        return trace
    start = len(code)
    while start and code[start - 1].phase is not Phase.FORWARD and not can_fail(code[start - 1]):
        start -= 1
    pieces: _Pieces = {}
    rest = [piece for it in code[start:] for piece in _split(it, pieces)]
    runs = _independent_runs(rest)
    rest[len(rest) - sum(map(len, runs)) :] = [it for run in runs for it in run]
    # A piece may wait for others only if nothing waits for it.
    last = {run[-1] for run in runs}
    rest = [*_in_buckets(hoisted(rest, runs), {it: pieces[it] for it in last & pieces.keys()})]
    return replace(trace, instructions=[*code[:start], *rest])


def _bytes_read(launches: Sequence[Launch]) -> int:
    return sum(it.nbytes for it in set(buffers([t for it in launches for t in it.ins])))


def _split(it: Launch, pieces: _Pieces) -> list[Launch]:
    if not (it.phase is Phase.UPDATE and is_kernel(it) and KERNELS[it.kernel].separable):
        return [it]
    repeats = range(len(it.outs[KERNELS[it.kernel].outs[0].place]))
    own = {_part(it, [i]): (it, i) for i in repeats}
    pieces |= own
    return [*own]


def _part(it: Launch, repeats: Sequence[int]) -> Launch:
    outs, ins, params = KERNELS[it.kernel].select(it.outs, it.ins, it.params, repeats)
    part = it.with_operands(outs, ins)
    part.params = params
    return part


def _independent_runs(code: list[Launch]) -> list[list[Launch]]:
    """Divides the end of the code into runs of which none depends on another. A run has updates,
    and the passes over memory that finish a gradient for them alone, such as an embedding's."""
    accesses = Accesses(code)
    runs: dict[int, list[int]] = {}  # positions, by one of them
    run_of: dict[int, int] = {}
    users: dict[Any, list[int]] = {}
    writer: dict[Any, int] = {}
    for at, it in reversed([*enumerate(code)]):
        reads, writes = accesses.of([it])
        later = [writer[name] for name in reads if name in writer]
        later += [user for name in writes for user in users.pop(name, ())]
        joined = {run_of[position] for position in later}
        finishes = len(joined) == 1 and is_kernel(it) and not flops_of(it)
        if it.phase is not Phase.UPDATE and not finishes:
            break
        runs[at] = [at, *[position for run in joined for position in runs.pop(run)]]
        run_of.update(dict.fromkeys(runs[at], at))
        writer.update(dict.fromkeys(writes, at))
        for name in (*reads, *writes):
            users.setdefault(name, []).append(at)
    # Of runs that are ready together, those that only free memory go before those that take more.
    order = sorted(runs, key=lambda first: (code[first].phase is not Phase.UPDATE, first))
    return [[code[at] for at in sorted(runs[first])] for first in order]


def _in_buckets(code: list[Launch], pieces: _Pieces) -> Iterator[Launch]:
    """Holds pieces back until they fill a bucket, and joins those of one launch again."""
    waiting: list[Launch] = []
    for are_pieces, launches in groupby(code, pieces.__contains__):
        if not are_pieces:
            yield from launches
        elif _bytes_read(waiting := [*waiting, *launches]) >= _BUCKET_BYTES:
            yield from _joined(waiting, pieces)
            waiting = []
    yield from _joined(waiting, pieces)


def _joined(launches: list[Launch], pieces: _Pieces) -> list[Launch]:
    repeats: dict[Launch, list[int]] = {}
    for whole, repeat in map(pieces.__getitem__, launches):
        repeats.setdefault(whole, []).append(repeat)
    return [_part(whole, sorted(own)) for whole, own in repeats.items()]
