"""Which instructions of a compiled step can fail."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from graph.compile.ir import (
    KEEP,
    LOOP,
    Buffer,
    Trace,
    Uses,
    buffers,
    can_unroll,
    indexes_a_table,
    is_kernel,
    is_pure,
    lasting,
    renamed,
    writes_state,
)
from graph.compile.passes.simplify import expression
from graph.engines.dtypes import INT64
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Phase


def can_fail(it: Launch) -> bool:
    """Python always can. A kernel over planned memory can only meet a bad index, and whoever queues
    a write to state has checked the indices of that."""
    if it.kernel == LOOP:
        body = it.params[0].body
        leases = any(t is None for t in it.ins)
        in_python = not (body.replay or can_unroll(it))
        return leases or in_python or any(map(can_fail, body.launches))
    if not is_kernel(it):
        return it.kernel != KEEP
    return _checks(it) and not (it.checked or (it.phase is Phase.UPDATE and writes_state(it)))


def mark_repeated_checks(trace: Trace) -> Trace:
    """Marks a launch as `checked` if an earlier one has held the same indices to the same limit.
    They may lie in another buffer, as those that a checkpoint computes again do."""
    code = list(trace.instructions)
    if not any(_checks(it) for it in code if it.phase is not Phase.FORWARD):
        return trace
    makers = _makers_of_indices(trace)
    known: dict[tuple[Any, ...], Launch] = {}
    same: dict[Buffer, Buffer] = {}
    passed: set[tuple[Any, ...]] = set()
    changes = 0  # of lasting state, so far
    for at, it in enumerate(code):
        if _checks(it):
            t = _indices(it)
            values = same.get(t.buffer, t.buffer) if buffers([t]) else (t.buffer, changes)
            strides = tuple([stride for n, stride in zip(t.shape, t.strides) if n > 1])
            check = KERNELS[it.kernel].checks, values, t.offset, t.shape, strides, _limit(it)
            if (*check, *it.params) in passed:
                code[at] = replace(it, checked=True)
            passed |= {check, (*check, *it.params)}  # a param can only make a check stricter
        if it in makers:
            key = expression(renamed(it, same)), changes if lasting(it.ins) else None
            same.update(zip(buffers(it.outs), buffers(known.setdefault(key, it).outs)))
        changes += not is_kernel(it) or writes_state(it)
    return replace(trace, instructions=code)


def _checks(it: Launch) -> bool:
    return is_kernel(it) and bool(KERNELS[it.kernel].checks)


def _indices(it: Launch) -> Any:
    return next(t for t in it.ins if t is not None and t.dtype == INT64)


def _limit(it: Launch) -> tuple[int, ...]:
    """The part of an operand's shape that sets the range of the indices."""
    if not indexes_a_table(it):
        return it.ins[0].shape
    return (it.outs[0] if KERNELS[it.kernel].updates else it.ins[-1]).shape[-2:-1]


def _makers_of_indices(trace: Trace) -> set[Launch]:
    """The launches that compute indices, and whose results follow from their inputs alone."""
    code, uses = trace.instructions, Uses(trace)
    pending = buffers([_indices(it) for it in code if _checks(it)])
    makers: set[Launch] = set()
    while pending:
        if (at := uses.only_writer(pending.pop())) is None or (it := code[at]) in makers:
            continue
        if is_pure(it) and all(uses.only_writer(out) == at for out in buffers(it.outs)):
            makers.add(it)
            pending += buffers(it.ins)
    return makers
