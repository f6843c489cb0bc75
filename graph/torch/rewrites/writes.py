"""Merges a run of writes to parts of a tensor, as from `out[:, t] = h`, into one copy of it.

A read between two writes would need the whole tensor as it is then. So each read first looks past
the writes that miss it, and takes the value of one that it meets exactly.
"""

from __future__ import annotations

from collections import Counter

from graph.torch.ir.footprints import Footprint, footprint_of
from graph.torch.ir.program import SOURCE, WRITE_VIEW, Builtin, Call, Program, Var, View
from graph.torch.ir.schemas import aten

_READS = {aten.select.int, aten.slice.Tensor, aten.narrow.default, aten.detach.default}


def merge_writes(program: Program) -> Program:
    """The program must be specialised."""
    footprints = _movable_writes(program)
    if not footprints:
        return program
    reads: dict[Var, tuple[Var, list[View]]] = {}
    for call in program.calls:
        x = call.args["self"] if call.op in _READS else None
        if (x in footprints or x in reads) and call.results[0].requires_grad == x.requires_grad:
            whole, views = reads.get(x, (x, []))
            views = [*views, View(call.op, call.args | {"self": SOURCE}, 0)]
            reads[call.results[0]] = whole, views
            _read_earlier(call, whole, footprint_of(whole, views), footprints)
    return _joined(program.pruned(), footprints)


def _movable_writes(program: Program) -> dict[Var, Footprint]:
    """By its result, the footprint of each write. It leaves out those whose results matter as such:
    where the gradient stops, and where a builtin, such as a hook, may look at it."""
    builtins = [it for it in program.calls if isinstance(it.op, Builtin)]
    watched = {var for it in builtins if it.op is not WRITE_VIEW for var in it.operands}
    footprints = {}
    for call in builtins:
        if call.op is WRITE_VIEW and (result := call.results[0]) not in watched:
            tracks = any(it.requires_grad for it in (call.args["x"], *call.args["values"]))
            footprint = footprint_of(result, *call.args["views"])
            if tracks == result.requires_grad and footprint is not None and not footprint.repeats:
                footprints[result] = footprint
    return footprints


def _read_earlier(
    call: Call, whole: Var, part: Footprint | None, footprints: dict[Var, Footprint]
) -> None:
    x = whole
    while part is not None and x.call is not None and x in footprints:
        if part == footprints[x]:
            call.op, call.args = aten.alias.default, {"self": x.call.args["values"][0]}
            return
        if not part.avoids(footprints[x]):
            break
        x = x.call.args["x"]
    if part is not None and x is not whole:
        sizes = {"size": [*part.shape], "stride": [*part.strides], "storage_offset": part.offset}
        call.op, call.args = aten.as_strided.default, {"self": x, **sizes}


def _joined(program: Program, footprints: dict[Var, Footprint]) -> Program:
    """A write takes over those before it, if nothing else reads their result. It replaces one to
    the same place, of which `out[t] += h` makes two."""
    readers = Counter([*program.outputs, *[var for it in program.calls for var in it.operands]])
    runs: dict[Var, dict[Footprint, Call]] = {}
    starts: dict[Var, Var] = {}
    for call in program.calls:
        if call.op is WRITE_VIEW and (result := call.results[0]) in footprints:
            x, part = call.args["x"], footprints[result]
            joins = x in runs and readers[x] == 1
            joins = joins and x.call.place.checkpoints == call.place.checkpoints
            joins = joins and all(part == it or part.avoids(it) for it in runs[x])
            runs[result], starts[result] = (runs.pop(x), starts[x]) if joins else ({}, x)
            runs[result][part] = call
    for result, run in runs.items():
        lists = {name: [it.args[name][0] for it in run.values()] for name in ("values", "views")}
        run[footprints[result]].args = {"x": starts[result], **lists}
    return program.pruned()
