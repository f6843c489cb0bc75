"""Updates each parameter as soon as backward is done with it, so that its gradient is still in
cache, and the next one can take its memory.

It runs after recomputation and fusion, and moves an update no higher than the last launch that
reads the old weights. A step that clips needs no rule of its own: each update reads the norm of all
gradients, and so stays where it is. Nor does any update pass an instruction that can fail.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from graph.compile.ir import Buffer, Trace, buffers, flops_of, is_kernel
from graph.compile.passes.failures import can_fail
from graph.compile.passes.hoisting import accesses, aliases, hoisted
from graph.engines.kernels import KERNELS, Argument
from graph.engines.launch import Launch, Phase

# Gradients wait until they have this many bytes together, so that small ones share a launch.
_BUCKET_BYTES = 256 << 10


class _Separable:
    """A launch that may be split between the repeats of its arguments."""

    def __init__(self, it: Launch) -> None:
        kernel, self._launch = KERNELS[it.kernel], it
        declared = kernel.outs, kernel.ins, kernel.params
        self._groups = [*map(_repeats, declared, (it.outs, it.ins, it.params))]
        self.count = len(self._groups[0][1])

    def part(self, repeats: Sequence[int]) -> Launch:
        outs, ins, params = [
            (*before, *chain(*map(each.__getitem__, repeats)), *after) if each else before
            for before, each, after in self._groups
        ]
        part = self._launch.with_operands(outs, ins)
        part.params = params
        return part


_Pieces = dict[Launch, tuple[_Separable, int]]
"""For a launch on one repeat: what it is a part of, and which repeat."""


def with_early_updates(trace: Trace) -> Trace:
    code = trace.instructions
    read = _buffers_read([it for it in code if it.phase is Phase.UPDATE])
    if sum([it.nbytes for it in read]) < 2 * _BUCKET_BYTES:
        return trace
    start = len(code)
    while start and code[start - 1].phase is not Phase.FORWARD and not can_fail(code[start - 1]):
        start -= 1
    rest, pieces = _split(code[start:])
    runs = _independent_runs(rest, aliases(code[start:]))
    rest[len(rest) - sum(map(len, runs)) :] = [it for run in runs for it in run]
    # A piece may wait for others only if nothing waits for it.
    pieces = {run[-1]: pieces[run[-1]] for run in runs if run[-1] in pieces}
    return replace(trace, instructions=[*code[:start], *_in_buckets(hoisted(rest, runs), pieces)])


def _buffers_read(launches: Sequence[Launch]) -> set[Buffer]:
    return set(buffers([t for it in launches for t in it.ins]))


def _repeats(declared: Sequence[Argument], items: Sequence[Any]) -> tuple[Any, list[Any], Any]:
    """The items before the run that repeats, those of each repeat, and those after."""
    items, run = tuple(items), next((it.place for it in declared if it.repeated), None)
    if not isinstance(run, slice):
        return items, [], ()
    start, stop, step = run.indices(len(items))
    return items[:start], [items[at : at + step] for at in range(start, stop, step)], items[stop:]


def _split(code: Sequence[Launch]) -> tuple[list[Launch], _Pieces]:
    split: list[Launch] = []
    pieces: _Pieces = {}
    for it in code:
        if it.phase is Phase.UPDATE and is_kernel(it) and KERNELS[it.kernel].separable:
            whole = _Separable(it)
            pieces |= (own := {whole.part([i]): (whole, i) for i in range(whole.count)})
            split += own
        else:
            split.append(it)
    return split, pieces


def _independent_runs(code: list[Launch], names: dict[Any, Any]) -> list[list[Launch]]:
    """Divides the end of the code into runs of which none depends on another. A run has updates,
    and the passes over memory that finish a gradient for them alone, such as an embedding's."""
    runs: dict[int, list[int]] = {}  # positions, by the first of them
    run_of: dict[int, int] = {}
    users: dict[Any, list[int]] = {}
    writer: dict[Any, int] = {}
    for at in reversed(range(len(code))):
        reads, writes = accesses([it := code[at]], names)
        joined = {run_of[writer[name]] for name in reads if name in writer}
        joined |= {run_of[user] for name in writes if name in users for user in users[name]}
        if it.phase is not Phase.UPDATE and (len(joined) != 1 or not is_kernel(it) or flops_of(it)):
            break
        for name in writes:
            users[name], writer[name] = [at], at
        for name in reads:
            users.setdefault(name, []).append(at)
        runs[at] = [at, *chain(*map(runs.pop, joined))]
        run_of.update(dict.fromkeys(runs[at], at))
    # Of runs that are ready together, those that only free memory go before those that take more.
    order = sorted(runs, key=lambda first: (code[first].phase is not Phase.UPDATE, first))
    return [[code[at] for at in sorted(runs[first])] for first in order]


def _in_buckets(code: list[Launch], pieces: _Pieces) -> Iterator[Launch]:
    """Holds pieces back until they fill a bucket, and joins those of one launch again."""
    waiting: list[Launch] = []
    read: set[Buffer] = set()
    nbytes = 0
    for are_pieces, launches in groupby(code, pieces.__contains__):
        if not are_pieces:
            yield from launches
            continue
        waiting += (ready := [*launches])
        read |= (new := _buffers_read(ready) - read)
        nbytes += sum([it.nbytes for it in new])
        if nbytes >= _BUCKET_BYTES:
            yield from _joined(waiting, pieces)
            waiting, read, nbytes = [], set(), 0
    yield from _joined(waiting, pieces)


def _joined(launches: list[Launch], pieces: _Pieces) -> list[Launch]:
    repeats: dict[_Separable, list[int]] = {}
    for whole, repeat in map(pieces.__getitem__, launches):
        repeats.setdefault(whole, []).append(repeat)
    return [whole.part(sorted(own)) for whole, own in repeats.items()]
