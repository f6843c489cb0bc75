"""An optimizer's update: at the end of a compiled step, or replayed by `opt.step()`."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from graph.compile.record.recorder import Gradients, Recorder
from graph.compile.replay.commits import CommitCache
from graph.compile.update.nonfinite import NormCheck, is_nonfinite, norm_launches, warn_of_skip
from graph.compile.update.row_updates import squared_norm
from graph.core.parameter import Parameter
from graph.core.state import State, StateWatcher
from graph.engines import default_engine
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT64
from graph.engines.errors import BadIndexError, GraphError
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor
from graph.engines.watch import Watched


class Updater(Protocol):
    """What the compiler needs of an optimizer. `Optimizer` documents each method."""

    params: list[Parameter]

    def fingerprint(self) -> int: ...

    def moments(self) -> list[State]: ...

    def watched(self) -> list[Watched]: ...

    def revision(self) -> int: ...

    def clips(self) -> bool: ...

    def takes_rows(self, p: Parameter) -> bool: ...

    def check_compilable(self) -> None: ...

    def updates(
        self,
        engine: Engine,
        storage: Engine,
        grads: Mapping[Parameter, Tensor],
        squares: Tensor | None,
    ) -> list[Launch]: ...


def _launches(
    optimizers: Sequence[Updater],
    engine: Engine,
    storage: Engine,
    grads: Mapping[Parameter, Tensor],
    norm: Tensor | None,
    stops: bool,
) -> tuple[list[Launch], list[Launch]]:
    """The launches that write and check the `norm` of all gradients, and those that update."""
    sums, updates = [], []
    for it in optimizers:
        if not (own := {p: grads[p] for p in it.params if p in grads}):
            continue
        if norm is not None or it.clips():
            sums.append(squared_norm(engine, own))
        updates += it.updates(engine, storage, own, sums[-1] if it.clips() else None)
    return norm_launches(engine, sums, norm, stops) if norm is not None and sums else [], updates


class Updaters:
    """One optimizer or a list of them, as one. Each clips only its own gradients."""

    def __init__(self, given: Any) -> None:
        self.members: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not self.members or not all(hasattr(it, "compiled_steps") for it in self.members):
            raise GraphError(
                "expected an optimizer from graph.optim, or a list of them, not "
                f"{reprlib.repr(given)}"
            )
        self.params = [p for it in self.members for p in it.params]
        if shared := [p for p, count in Counter(self.params).items() if count > 1]:
            raise GraphError(f"parameter {shared[0].name!r} is in two of the optimizers")
        self._owners = {p: it for it in self.members for p in it.params}

    def fingerprint(self) -> int:
        return hash(tuple([it.fingerprint() for it in self.members]))

    def clips(self) -> bool:
        return any(it.clips() for it in self.members)

    def takes_rows(self, p: Parameter, stops: bool = True) -> bool:
        """Unless a norm that is NaN `stops` the update, clipping spreads it to every row."""
        owner = self._owners[p]
        return (stops or not owner.clips()) and owner.takes_rows(p)

    def moments(self) -> list[State]:
        return [state for it in self.members for state in it.moments()]

    def watched(self) -> list[Watched]:
        return [thing for it in self.members for thing in it.watched()]

    def revision(self) -> int:
        return sum(it.revision() for it in self.members)


def apply_update(
    optimizers: Sequence[Updater], check: NormCheck, recorder: Recorder, grads: Gradients
) -> Gradients:
    """The transform that clips and updates."""
    engine = recorder.engine
    norm, stops = check.norm_on(engine), check.stops
    first, updates = _launches(optimizers, recorder.tracer, engine, grads, norm, stops)
    recorder.updates = [*first, *recorder.updates, *updates]
    recorder.updated = list(grads)
    return {}


class UpdateReplays:
    """The recorded updates of one optimizer, by which of its parameters have gradients."""

    def __init__(self) -> None:
        self._cache = CommitCache(max_keys=16)
        self._watcher: StateWatcher | None = None
        self._version, self._moves, self._revision = -1, 0, -1

    def __reduce__(self) -> tuple[Any, ...]:
        return UpdateReplays, ()  # a copy of the optimizer has memory of its own

    def step(self, optimizer: Updater) -> None:
        try:
            return self._step(optimizer)
        except BadIndexError as error:
            if not is_nonfinite(error):
                raise
        warn_of_skip()

    def _step(self, optimizer: Updater) -> None:
        # Each is read once, since another thread's `zero_grad` may drop it at any time.
        found = {p: state for p in optimizer.params if (state := p.grad_state) is not None}
        if not (params := [*found]):
            return
        if self._watcher is None or self._watcher.version != self._version:
            self._drop_outdated(optimizer)
        states = [*found.values()]
        engine = states[0].engine or params[0].state.engine or default_engine()
        here, machine = engine.location, engine.machine()
        key = engine, machine, *params
        grads = [s.tensor if s.location == here else s.on(engine) for s in states]
        if replay := self._cache.get(key):
            replay([grad.buffer for grad in grads])
        else:
            self._record(optimizer, key, engine, params, grads)
        for p in params:
            p.grad_waits = False

    def _record(
        self,
        optimizer: Updater,
        key: tuple[Any, ...],
        engine: Engine,
        params: list[Parameter],
        grads: list[Tensor],
    ) -> None:
        def launches(runner: Engine, grads: Sequence[Tensor]) -> list[Launch]:
            norm = runner.memory.empty((), FLOAT64, "gradient norm") if optimizer.clips() else None
            by_parameter = dict(zip(params, grads))
            check, updates = _launches([optimizer], runner, engine, by_parameter, norm, stops=True)
            if runner is not engine:  # it records the addresses of the state, which is now here
                self._drop_outdated(optimizer)
            return check + updates

        machine = key[1]
        self._cache.commit(key, engine, machine, launches, grads, [p.version for p in params])

    def _drop_outdated(self, optimizer: Updater) -> None:
        if (revision := optimizer.revision()) != self._revision or self._watcher is None:
            self._cache.clear()
            states = [*(p.state for p in optimizer.params), *optimizer.moments()]
            self._watcher = StateWatcher(states, optimizer.watched())
        version, moves = self._watcher.version, self._watcher.moves()
        if moves != self._moves:
            self._cache.clear()
        self._version, self._moves, self._revision = version, moves, revision
