"""Binds a trace to memory, and assembles its entry points for the C replay.

Its buffers lie either at planned offsets in one workspace, or each in an arena block that the
replay leases before its first use and frees after its last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import dropwhile, groupby
from typing import Any, NamedTuple

from arena import Block
from graph.compile.ir import (
    HOST,
    KEEP,
    LOOP,
    PIN,
    UNPIN,
    Buffer,
    Trace,
    buffers,
    is_kernel,
    touched,
)
from graph.compile.replay import calls
from graph.compile.replay.loop import add_loop, interpret, unrolled
from graph.core.saver import SavedSet, SavedTensors
from graph.engines import instructions as op
from graph.engines.base import Counter, Engine
from graph.engines.instructions import Assembler
from graph.engines.launch import Launch, Phase
from graph.engines.native import NativeEngine, watches_launches
from graph.engines.tensor import Tensor

EntryPoint = Callable[[list[Any], tuple[Any, ...]], list[Any]]
"""Takes a frame and the arrays to load, and returns the arrays that it stored."""

WHOLE_STEP = (tuple(Phase),)
_LOAD, _STORE = "load", "store"


class Workspace(NamedTuple):
    block: Block
    offsets: Mapping[Buffer, int]

    def bind(self, t: Any) -> Any:
        if not isinstance(t, Tensor) or type(t.buffer) is not Buffer:
            return t
        offset = self.offsets[t.buffer] // t.dtype.itemsize + t.offset
        return Tensor(self.block, offset, t.shape, t.strides, t.dtype)

    def bind_launch(self, it: Launch) -> Launch:
        outs, ins = tuple(map(self.bind, it.outs)), tuple(map(self.bind, it.ins))
        return it.with_operands(outs, ins, self.bind(it.scratch))


class Executable:
    """It has one entry point for each tuple of phases in `entries`, to be called in that order and
    with the same frame. Forward loads the inputs and stores the outputs. Backward loads the seed,
    if the trace has one, and stores the inputs' gradients. The update raises `counters`.

    With no `workspace` its buffers are leased. The caller then puts `given` buffers in the first
    registers of the frame, and finds the parameters' gradients there at the end. The `carried`
    buffers come next, and pass from one executable to another: one that writes them leaves them in
    the frame, and one that only reads them finds them there and frees them.
    """

    def __init__(
        self,
        trace: Trace,
        engine: Engine,
        entries: Sequence[Sequence[Phase]] = WHOLE_STEP,
        *,
        workspace: Workspace | None = None,
        given: Iterable[Any] = (),
        carried: Sequence[Buffer] = (),
        saved: SavedTensors | None = None,
        counters: Sequence[Counter] = (),
    ) -> None:
        self._engine, self._workspace, self._saved = engine, workspace, saved
        self._native = isinstance(engine, NativeEngine)
        self._in_c = self._native and not watches_launches(engine)
        given = list(given)
        self.registers: dict[Any, int] = {it: i for i, it in enumerate([*given, *carried])}
        written = {b for it in trace.instructions for b in buffers(it.outs)} if carried else set()
        left = [buffer for buffer in carried if buffer in written]
        self._live = set(self.registers).difference(left)
        bodies = [self._with_transfers(trace, phases) for phases in entries]
        self._last_use: dict[Buffer, Launch | None] = {}
        if workspace is None:
            self._last_use = {b: it for body in bodies for it in body for b in touched(it)}
            self._last_use |= dict.fromkeys([*given, *left, *buffers(trace.parameter_gradients)])
            for buffer in self._last_use:
                self.registers.setdefault(buffer, len(self.registers))
        self.entries = [
            self._assemble(body, counters if Phase.UPDATE in phases else ())
            for body, phases in zip(bodies, entries)
        ]

    def _with_transfers(self, trace: Trace, phases: Sequence[Phase]) -> list[Launch]:
        loaded: list[Tensor] = []
        stored: list[Tensor] = []
        if Phase.FORWARD in phases:
            loaded += trace.inputs
            stored += trace.outputs
        code = [it for it in trace.instructions if it.phase in phases]
        loads = [Launch(_LOAD, (t,), (), (i,), "", Phase.FORWARD) for i, t in enumerate(loaded)]
        if Phase.BACKWARD in phases:
            stored += trace.input_gradients
            # No launch need write an empty gradient, and the caller must still find its block.
            if empty := tuple([t for t in trace.parameter_gradients if not t.size]):
                start = sum(it.phase is Phase.FORWARD for it in code)
                code.insert(start, Launch(KEEP, (), empty, (), "", Phase.BACKWARD))
            if trace.seed is not None:
                start = next(
                    (at for at, it in enumerate(code) if it.phase is not Phase.FORWARD), len(code)
                )
                seed = Launch(_LOAD, (trace.seed,), (), (len(loaded),), "", Phase.BACKWARD)
                code.insert(start, seed)
        # A device stores all in one download. The host frees each block once it is copied.
        parts = [(t,) for t in stored] if self._native else [tuple(stored)] * bool(stored)
        stores = [Launch(_STORE, (), ts, (i,), "", Phase.FORWARD) for i, ts in enumerate(parts)]
        if self._workspace is not None:
            bound = map(self._workspace.bind_launch, (*loads, *code, *stores))
            return [inner for it in bound for inner in unrolled(it)]
        # A leased output may view state, such as running statistics, that the update changes.
        end = next((at for at, it in enumerate(code) if it.phase is Phase.UPDATE), len(code))
        return [*loads, *code[:end], *stores, *code[end:]]

    def _assemble(self, body: list[Launch], counters: Sequence[Counter]) -> EntryPoint:
        code, engine = Assembler(), self._engine
        leased = self._workspace is None
        operands = [t for it in body for t in (*it.outs, *it.ins, it.scratch)] if leased else []
        for buffer in dict.fromkeys([t.buffer for t in operands if isinstance(t, Tensor)]):
            if buffer in self._live:
                code.add(op.BIND, self.registers[buffer])
        code.add(op.POLL)
        stored = [t for it in body if it.kernel == _STORE for t in it.ins]
        if stored and not self._native:
            code.add(op.CALL, partial(calls.reserve, engine, stored))
        groups = self._groups(body)
        # The counters rise with the last kernel, or once the last call has returned.
        work = [at for at, group in enumerate(groups) if not group or group[0].kernel != _STORE]
        if counters and not (work and is_kernel(groups[work[-1]][0])):
            groups.insert(work[-1] + 1 if work else 0, [])
            work.append(work[-1] + 1 if work else 0)
        # A device's last replay reads the results in the same download as its status.
        fetches = bool(stored and work) and not (leased or self._native)
        fetches = fetches and all(map(is_kernel, groups[work[-1]]))
        updates = [at for at, group in enumerate(groups) if any(map(_is_update, group))]
        for at, group in enumerate(groups):
            if [at] == updates[:1]:
                code.add(op.COMMIT)
            if leased:
                self._lease(code, group)
            if fetches and at == work[-1]:
                last = engine.replay(group, counters)
                code.add(op.CALL, partial(calls.store, engine, self.registers, stored, last))
                break
            if group and not is_kernel(group[0]):
                self._add_special(code, group[0])
            else:
                self._add_kernels(code, group, counters if [at] == work[-1:] else ())
            if leased:
                self._free(code, group)

        threads, isa = (
            (engine.threads, engine.isa) if isinstance(engine, NativeEngine) else (1, None)
        )
        sets = None if self._saved is None else self._saved.sets
        replay = code.finish(
            threads, isa, self.registers, len(stored), engine.arena, sets, SavedSet
        )
        return replay.run if self._native else partial(calls.run_as_pass, engine, replay.run)

    def _groups(self, body: list[Launch]) -> list[list[Launch]]:
        """Runs of launches with nothing to lease or free between them. An update is one run, with
        the launches of backward that lie among its own, so that nothing can fail halfway through.
        In a device's workspace it joins the run before it: those launches are only queued, so no
        Ctrl-C could come between the two."""
        on_host = self._engine.memory.device.host_visible
        committed = set(dropwhile(lambda it: not _is_update(it), body))

        def key(it: Launch) -> object:
            if not is_kernel(it):
                return it
            if self._workspace is None:
                return None if _is_update(it) else it
            return on_host and it in committed

        return [list(group) for _, group in groupby(body, key)]

    def _lease(self, code: Assembler, group: list[Launch]) -> None:
        for it in group:
            if it.kernel == HOST:
                continue  # it returns blocks of its own
            scratch = it.scratch if self._runs_in_c(it) else None
            for buffer in buffers((*it.outs, scratch, *it.ins)):
                if buffer not in self._live:
                    self._live.add(buffer)
                    culprit = it if it.label else None
                    register = self.registers[buffer]
                    code.add(op.LEASE, register, buffer.nbytes, buffer.label, culprit=culprit)

    def _free(self, code: Assembler, group: list[Launch]) -> None:
        for it in group:
            for buffer in touched(it):
                if self._last_use[buffer] is it and buffer in self._live:
                    self._live.remove(buffer)
                    code.add(op.FREE, self.registers[buffer])

    def _runs_in_c(self, it: Launch) -> bool:
        # Only the launches of `forward` and `backward` go through a `launch` that was replaced.
        bypasses_launch = self._workspace is not None or it.phase is Phase.UPDATE
        return self._in_c or (self._native and bypasses_launch)

    def _add_kernels(
        self, code: Assembler, group: list[Launch], counters: Sequence[Counter]
    ) -> None:
        engine, registers = self._engine, self.registers
        if self._runs_in_c(group[0]) if group else self._native:
            for it in group:
                code.launch(it)
            for counter in counters:
                code.add(op.COUNT, counter)
        elif self._workspace is not None:
            code.add(op.CALL, partial(calls.replay, engine.replay(group, counters)))
        elif not group or group[0].phase is Phase.UPDATE:
            code.add(op.CALL, partial(calls.commit, engine, registers, group, counters))
        else:
            (it,) = group
            code.add(op.CALL, partial(calls.launch, engine, registers, it), culprit=it)
            for counter in counters:
                code.add(op.COUNT, counter)

    def _add_special(self, code: Assembler, it: Launch) -> None:
        engine, registers = self._engine, self.registers
        if it.kernel == HOST:
            if _is_update(it) and not self._native:  # an earlier fault must stop it
                code.add(op.CALL, partial(calls.synchronize, engine))
            code.add(
                op.CALL, calls.HostCall(engine, registers, it), culprit=it if it.label else None
            )
            for buffer in buffers(it.outs):
                self._live.add(buffer)
                code.add(op.BIND, registers[buffer])
        elif it.kernel == LOOP and it.params[0].body.replay and self._runs_in_c(it):
            add_loop(code, it)
        elif it.kernel == LOOP:
            code.add(op.CALL, partial(interpret, engine, registers, it), culprit=it)
        elif it.kernel == PIN:
            blocks = tuple([registers[buffer] for buffer in buffers(it.ins)])
            code.add(op.PIN, it.params[0].key, it.label, blocks, culprit=it)
        elif it.kernel == UNPIN:
            code.add(op.UNPIN, it.params[0].key)
        elif it.kernel == _STORE and not self._native:
            code.add(op.CALL, partial(calls.store, engine, registers, it.ins, None))
        elif it.kernel != KEEP:
            (tensor,), (position,) = (*it.outs, *it.ins), it.params
            if self._native:
                code.transfer(op.LOAD if it.kernel == _LOAD else op.STORE, position, tensor)
            else:
                code.add(op.CALL, partial(calls.load, engine, registers, position, tensor))


def _is_update(it: Launch) -> bool:
    return it.phase is Phase.UPDATE
