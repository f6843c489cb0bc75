"""An optimizer's update: as the last stage of a compiled step, or replayed by `opt.step()`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol
from weakref import WeakSet

from graph.compile.commits import CommitCache
from graph.compile.recorder import Gradients, Recorder
from graph.core.parameter import Parameter
from graph.core.state import State, StateWatcher
from graph.engines import default_engine
from graph.engines.base import Engine
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor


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


class UpdateReplays:
    """The recorded updates of one optimizer, by which of its parameters have gradients."""

    def __init__(self) -> None:
        self._cache = CommitCache(max_keys=16)
        self._watcher: StateWatcher | None = None
        self._version, self._moves = -1, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return UpdateReplays, ()  # a copy of the optimizer has memory of its own

    def step(self, optimizer: Updater) -> None:
        params = [p for p in optimizer.params if p.grad_state is not None]
        if not params:
            return
        if self._watcher is not None and self._watcher.version != self._version:
            self._drop_moved(self._watcher)
        states: list[Any] = [p.grad_state for p in params]
        engine = states[0].engine or params[0].state.engine or default_engine()
        here, machine = engine.location, engine.provenance()
        key = engine, machine.get("threads"), machine.get("isa"), *params
        grads = [s.tensor if s.location == here else s.on(engine) for s in states]
        if replay := self._cache.get(key):
            return replay([grad.buffer for grad in grads])

        def launches(runner: Engine, grads: Sequence[Tensor]) -> list[Launch]:
            updates = optimizer.updates(runner, engine, dict(zip(params, grads)))
            if runner is not engine:  # it records the addresses of the state, which is now here
                self._watch(optimizer)
            return updates

        self._cache.commit(key, engine, launches, grads, [p.version for p in params])

    def _watch(self, optimizer: Updater) -> None:
        if self._watcher is None:
            weights = [p.state for p in optimizer.params]
            self._watcher = StateWatcher([*weights, *optimizer.moments(), *optimizer.hypers()])
        self._drop_moved(self._watcher)

    def _drop_moved(self, watcher: StateWatcher) -> None:
        version, moves = watcher.version, watcher.moves()
        if moves != self._moves:
            self._cache.clear()
        self._version, self._moves = version, moves
