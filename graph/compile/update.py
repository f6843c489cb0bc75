"""An optimizer's update: as the last stage of a compiled step, or replayed by `opt.step()`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol
from weakref import WeakSet

from graph.compile.executable import EntryPoint, Executable
from graph.compile.ir import Trace
from graph.compile.plan import with_scratch
from graph.compile.recorder import Gradients, Recorder
from graph.compile.tracer import Tracer, planned
from graph.core.parameter import Parameter
from graph.core.state import State, StateWatcher
from graph.engines import default_engine
from graph.engines.base import Counter, Engine
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor

_MAX_REPLAYS = 16


class Updater(Protocol):
    """What the compiler needs of an optimizer."""

    params: list[Parameter]
    steps: WeakSet[Any]

    def fingerprint(self) -> int: ...

    def hypers(self) -> list[State]: ...

    def moments(self) -> list[State]: ...

    def updates(
        self, engine: Engine, storage: Engine, grads: Mapping[Parameter, Tensor]
    ) -> list[Launch]: ...


def apply_update(optimizer: Updater, recorder: Recorder, grads: Gradients) -> Gradients:
    """The stage of a compiled step that clips and updates."""
    recorder.updates += optimizer.updates(recorder.tracer, recorder.engine, grads)
    recorder.updated = list(grads)
    return {}


def assemble_update(
    engine: Engine,
    record: Callable[[Tracer], list[Launch]],
    given: Sequence[Tensor],
    counters: Sequence[Counter] = (),
) -> tuple[EntryPoint, list[None]]:
    """The replay of the launches that `record` makes and returns, and the empty registers that
    follow the buffers of the `given` tensors in its frame."""
    tracer = Tracer(engine)
    tracer.commit(record(tracer))
    trace = with_scratch(Trace(tracer.instructions, (), ()), engine)
    executable = Executable(trace, engine, given=[t.buffer for t in given], counters=counters)
    return executable.entries[0], [None] * (len(executable.registers) - len(given))


class UpdateReplays:
    """The recorded updates of one optimizer, by which of its parameters have gradients."""

    def __init__(self) -> None:
        self._replays: dict[tuple[Any, ...], tuple[EntryPoint, list[None]]] = {}
        self._watcher: StateWatcher | None = None
        self._version, self._moves = -1, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return UpdateReplays, ()  # a copy of the optimizer has memory of its own

    def step(self, optimizer: Updater) -> None:
        params = [p for p in optimizer.params if p.grad_state is not None]
        if not params:
            return
        if self._watcher is None or self._watcher.version != self._version:
            self._drop_moved(optimizer)
        states: list[Any] = [p.grad_state for p in params]
        engine = states[0].engine or params[0].state.engine or default_engine()
        here, machine = engine.location, engine.provenance()
        key = engine, machine.get("threads"), machine.get("isa"), *params
        run, spare_registers = self._replays.get(key) or self._record(key, optimizer, params)
        frame = [(s.tensor if s.location == here else s.on(engine)).buffer for s in states]
        frame += spare_registers
        try:
            run(frame, ())
        finally:
            frame.clear()

    def _drop_moved(self, optimizer: Updater) -> None:
        if self._watcher is None:
            weights = [p.state for p in optimizer.params]
            self._watcher = StateWatcher([*weights, *optimizer.moments(), *optimizer.hypers()])
        version, moves = self._watcher.version, self._watcher.moves()
        if moves != self._moves:
            self._replays.clear()
        self._version, self._moves = version, moves

    def _record(
        self, key: tuple[Any, ...], optimizer: Updater, params: list[Parameter]
    ) -> tuple[EntryPoint, list[None]]:
        engine, grads = key[0], {p: planned(p.shape, p.dtype) for p in params}
        replay = assemble_update(
            engine,
            lambda tracer: optimizer.updates(tracer, engine, grads),
            list(grads.values()),
            [p.version for p in params],
        )
        self._drop_moved(optimizer)  # recording has brought the state to this engine
        if len(self._replays) == _MAX_REPLAYS:
            self._replays.clear()
        self._replays[key] = replay
        return replay
