"""Passes that remove work and memory: dead code, common subexpressions, needless copies, and
outputs written in place."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from graph.compile.ir import (
    Buffer,
    Trace,
    Uses,
    buffers,
    fills,
    is_copy,
    is_kernel,
    is_pure,
    moved,
    renamed,
    touched,
    writes_state,
)
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor


def remove_dead(trace: Trace) -> Trace:
    """Keeps what feeds an output or has an effect. Checking an index is one."""
    needed = set(buffers(trace.results))
    kept = []
    for it in reversed(trace.instructions):
        effect = not is_kernel(it) or it.phase is Phase.UPDATE or KERNELS[it.kernel].checks
        if effect or writes_state(it) or not needed.isdisjoint(buffers(it.outs)):
            needed.update(buffers(it.ins))
            kept.append(it)
    return replace(trace, instructions=kept[::-1])


def share_common_subexpressions(trace: Trace) -> Trace:
    """Where a definition or a gradient rule computes a value that the trace already has, reads that
    one. Each node expands its rule alone, so nested gradients repeat much of their work."""
    if not any(it.definition for it in trace.instructions):
        return trace
    uses = Uses(trace)
    # Anything but a pure launch may write to a buffer that it is given.
    private = {buffer for buffer, writes in uses.writes.items() if len(writes) == 1}
    private -= {buffer for it in trace.instructions if not is_kernel(it) for buffer in touched(it)}
    results = set(buffers(trace.results))
    known: dict[tuple[Any, ...], Launch] = {}
    merged: dict[Buffer, Buffer] = {}
    code, repeating = [], False
    for recorded in trace.instructions:
        it = renamed(recorded, merged)
        # Python may change a parameter. A checkpoint runs again so that its first values can go.
        if not is_kernel(it) or writes_state(it) or (it.repeat and not repeating):
            known.clear()
        repeating, made = it.repeat, buffers(it.outs)
        if is_pure(it) and private.issuperset(made):
            earlier = known.setdefault(expression(it), it)
            if earlier is not it and it.definition and results.isdisjoint(made):
                merged.update(zip(made, buffers(earlier.outs)))
                continue
        code.append(it)
    return replace(trace, instructions=code)


def expression(it: Launch) -> tuple[Any, ...]:
    """Equal for two launches that give the same bytes."""
    return (
        it.kernel,
        tuple([p if isinstance(p, bytes) else repr(p) for p in it.params]),  # 0.0 is not -0.0
        tuple([t and (id(t.buffer), t.offset, t.shape, t.strides, t.dtype) for t in it.ins]),
        tuple([t and (t.buffer.nbytes, t.offset, t.shape, t.strides, t.dtype) for t in it.outs]),
    )


def forward_copies(trace: Trace) -> Trace:
    """Where a buffer is assembled from copies of temporaries, has their writers write into it."""
    uses, code = Uses(trace), list(trace.instructions)
    dropped = set()
    for buffer, writes in uses.writes.items():
        copies = [trace.instructions[at] for at in writes]
        if len(copies) < 2 or not all(is_copy(copy) for copy in copies):
            continue
        if sum(copy.outs[0].nbytes for copy in copies) != buffer.nbytes:
            continue  # they overlap, so their order matters
        for at in writes:
            target, source = code[at].outs[0], code[at].ins[0]
            writer = uses.only_writer(source.buffer)
            if writer is None or uses.reads[source.buffer] != [at] or not fills(source):
                continue
            if (direct := _redirected(code[writer], source, target)) is not None:
                code[writer] = direct
                dropped.add(at)
    return replace(trace, instructions=[it for at, it in enumerate(code) if at not in dropped])


def _redirected(writer: Launch, source: Tensor, target: Tensor) -> Launch | None:
    if not (is_pure(writer) and KERNELS[writer.kernel].strided_rows):
        return None
    outs = list(writer.outs)
    position = next(
        i for i, out in enumerate(outs) if out is not None and out.buffer is source.buffer
    )
    view = target.view(outs[position].shape) if fills(outs[position]) else None
    if view is None or view.strides[-1:] != (1,):
        return None
    outs[position] = view
    return replace(writer, outs=tuple(outs))


def reuse_in_place(trace: Trace, spared: Collection[Buffer] = ()) -> Trace:
    """Writes an output over an input that dies there, unless either is `spared`. A copy onto itself
    then goes."""
    spans = trace.lifetimes()
    merged: dict[Buffer, Buffer] = {}
    code = []
    for at, it in enumerate(trace.instructions):
        taken: set[Buffer] = set()
        for out, source in _in_place_pairs(it):
            old, new = source.buffer, out.buffer
            if old in spared or new in spared:
                continue
            if spans[old][1] == at and spans[new][0] == at and taken.isdisjoint((old, new)):
                merged[new] = merged.get(old, old)
                taken.update((old, new))
        if not (taken and is_copy(it)):
            code.append(renamed(it, merged))
    return replace(
        trace,
        instructions=code,
        outputs=moved(trace.outputs, merged),
        input_gradients=moved(trace.input_gradients, merged),
        parameter_gradients=moved(trace.parameter_gradients, merged),
    )


def _in_place_pairs(it: Launch) -> list[tuple[Tensor, Tensor]]:
    if not is_pure(it):
        return []
    if KERNELS[it.kernel].elementwise:
        pairs = [(out, source) for out in it.outs for source in it.ins]
    else:
        pairs = [(it.outs[out], it.ins[source]) for out, source in KERNELS[it.kernel].in_place]
    return [
        (out, source)
        for out, source in pairs
        if out is not None
        and source is not None
        and fills(out)
        and fills(source)
        and out.spec == source.spec
        and sum(buffer is source.buffer for buffer in touched(it)) == 1
    ]
