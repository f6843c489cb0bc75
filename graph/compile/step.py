"""The callable that `Graph.compile` returns: a cache of plans over one workspace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Protocol

from arena import Block, parse_size
from graph.compile.accumulation import AccumulateGrad, MeanOverCalls
from graph.compile.cache import RecentPlans
from graph.compile.executable import EntryPoint, Executable, Workspace
from graph.compile.plan import BudgetError, Plan, make_plan
from graph.compile.profile import Profile, measure
from graph.compile.recorder import GradientTransform, Recorder, Variant
from graph.compile.update import Updater, Updaters, apply_update
from graph.core.feeds import Feeds, Order
from graph.core.guard import Guard
from graph.core.saver import SavedTensors
from graph.core.schedule import Schedule
from graph.core.state import State, StateWatcher
from graph.engines import runs
from graph.engines.base import Counter, Engine
from graph.engines.errors import GraphError
from graph.engines.instructions import call_signature

_MAX_CALLS = 4096
_UNKNOWN = None, None


class Source(Protocol):
    """What the compiler needs of a graph."""

    schedule: Schedule
    feeds: Feeds
    engine: Engine
    rng: State

    @property
    def training(self) -> bool: ...


class Replicas(Protocol):
    """The processes that train one model together, this one among them."""

    rank: int
    size: int

    def all_reduce(self, optimizer: Updater) -> GradientTransform:
        """The stage that sums the gradients of them all."""


@dataclass(slots=True)
class _Entry:
    plan: Plan
    counters: list[Counter]
    statistics: list[State]
    """The state that its forward updates, such as running statistics."""
    run: EntryPoint | None = None
    last_used: int = 0


def _count(given: Any, what: str) -> int:
    if not isinstance(given, Integral) or int(given) < 1:
        raise GraphError(f"{what} must be a whole number from 1, not {given!r}")
    return int(given)


class Step:
    """Call it as `Graph.forward` is called. It plans on first meeting each set of shapes."""

    def __init__(
        self,
        graph: Source,
        optimizers: Updater | Sequence[Updater] | None,
        backward: bool,
        accumulate: int,
        memory_budget: int | str | None,
        replicas: Replicas | None = None,
    ) -> None:
        self._optimizer = optimizer = None if optimizers is None else Updaters(optimizers)
        for it in optimizer.members if optimizer else ():
            if set(it.params).isdisjoint(graph.schedule.parameters.values()):
                name = type(it).__name__
                raise GraphError(f"the optimizer {name} holds none of this graph's parameters")
        accumulate = _count(accumulate, "accumulate")
        if accumulate > 1 and optimizer is None:
            raise GraphError("accumulate needs an optimizer; backward=True already adds into .grad")
        self._graph, self._engine, self._accumulate = graph, graph.engine, accumulate
        self._budget = None if memory_budget is None else parse_size(memory_budget)
        self._saved = SavedTensors(graph.engine.arena)
        self._guard = Guard(self._saved)
        schedule = graph.schedule
        self._rank = replicas.rank if replicas else 0
        self._transforms: list[GradientTransform] = []
        self._chosen = set(schedule.parameters.values() if backward else ())
        if optimizer:
            self._chosen = set(optimizer.params)
            self._transforms = [
                MeanOverCalls(accumulate, accumulate * (replicas.size if replicas else 1)),
                *([replicas.all_reduce(optimizer)] if replicas else []),
                partial(apply_update, optimizer),
            ]
        elif backward:
            self._transforms = [AccumulateGrad(graph.engine)]
        self._watch()
        self._moves = 0
        self._several = len(schedule.outputs) != 1
        self._calls = Counter()
        self._trainable = self._accumulating = frozenset[int]()
        self._entries = RecentPlans()
        self._entry_of_call: dict[tuple[Any, ...], tuple[Order, _Entry]] = {}
        self._clock = 0
        self._workspace: Block | None = None
        self._latest: _Entry | None = None
        self._provenance: dict[str, Any] = {}
        for it in optimizer.members if optimizer else ():
            it.compiled_steps.add(self)

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        outputs = self._guard.run(self._step, args, inputs)
        return tuple(outputs) if self._several else outputs[0]

    @property
    def plan(self) -> Plan:
        """The plan for the latest shapes."""
        if self._latest is None:
            raise GraphError("there is no plan yet: a step plans when it is first called")
        return self._latest.plan

    def provenance(self) -> dict[str, Any]:
        """The `engine`, `device`, `isa` and `threads` of its last call, or else of its next."""
        return dict(self._provenance or self._engine.provenance())

    @property
    def accumulated(self) -> int:
        """How many calls' gradients are waiting for the next update."""
        return self._calls.cell.value % self._accumulate

    def drop_accumulated(self) -> None:
        self._calls.cell.value = 0

    def profile(self, /, *args: Any, repeat: int = 10, **inputs: Any) -> Profile:
        """Times each kernel on these inputs. Parameters and all other state stay as they were."""
        return self._guard.run(self._profile, args, inputs, _count(repeat, "repeat"))

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        # Nearly every call is like an earlier one, and then it is enough to look that one up.
        turn = self._calls.cell.value % self._accumulate if self._accumulate > 1 else 0
        call = call_signature(args, kwargs), self._graph.training, turn
        order, entry = self._entry_of_call.get(call, _UNKNOWN)
        if entry is not None and self._watcher.version == self._version and not self._saved.sets:
            arrays = (*args, *kwargs.values()) if kwargs else args
            arrays = arrays if order is None else order(arrays)
        else:
            arrays, entry = self._prepare(args, kwargs)
            if known := self._graph.feeds.known.get(call[0]):
                self._entry_of_call[call] = known[0], entry
        if entry is not self._latest:
            self._use(entry)
        if runs.latest is not self._provenance:
            self._engine.announce(self._provenance)
        outputs = (entry.run or self._bind(entry))([], arrays)
        if self._saved.sets or self._saved.blocks:
            self._saved.release()
        return outputs

    def _profile(self, args: tuple[Any, ...], kwargs: dict[str, Any], repeat: int) -> Profile:
        arrays, entry = self._prepare(args, kwargs)
        self._engine.announce(self._provenance)
        workspace = self._workspace_for(entry.plan)
        profile = measure(entry.plan.trace, self._engine, workspace, arrays, repeat)
        self._saved.release()
        return profile

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], _Entry]:
        """The inputs in order, and the entry for them, which it plans if need be."""
        self._saved.release()  # in a forked child, another thread's call may have stopped halfway
        arrays, (specs, shapes) = self._graph.feeds.bind(self._engine, args, kwargs)
        if self._watcher.version != self._version:
            self._look_at_parameters()
        trainable, turn = self._trainable, self.accumulated
        if turn and trainable != self._accumulating:
            raise GraphError("requires_grad changed while gradients were being accumulated")
        if trainable != self._accumulating or len(self._entry_of_call) >= _MAX_CALLS:
            self._entry_of_call.clear()
        self._accumulating = trainable
        last = turn == self._accumulate - 1
        variant = Variant(specs, self._graph.training, trainable, turn == 0, last)
        machine = self._provenance.get("threads"), self._provenance.get("isa")
        key = shapes, *variant[1:], self._graph.schedule.evaluating(), *machine
        if key not in self._entries and self._entries.add(key, self._plan(variant)):
            self._entry_of_call.clear()
        self._use(self._entries[key])
        return arrays, self._entries[key]

    def _use(self, entry: _Entry) -> None:
        self._latest = entry
        entry.last_used = self._clock = self._clock + 1

    def _bind(self, entry: _Entry) -> EntryPoint:
        trace, workspace = entry.plan.trace, self._workspace_for(entry.plan)
        executable = Executable(trace, self._engine, workspace=workspace, counters=entry.counters)
        entry.run = executable.entries[0]
        return entry.run

    def _watch(self) -> None:
        schedule, optimizer = self._graph.schedule, self._optimizer
        leaves: tuple[Any, ...] = (*schedule.parameters.values(), *schedule.constants.values())
        states = [self._graph.rng, *(leaf.state for leaf in leaves)]
        others = [*self._engine.settings, *schedule.scopes]
        if optimizer:
            states += optimizer.moments()
            others += optimizer.watched()
        self._watcher, self._version = StateWatcher(states, others), -1
        self._revision = optimizer.revision() if optimizer else 0

    def _look_at_parameters(self) -> None:
        """Brings the state to this engine, and finds the parameters whose gradients it uses."""
        self._graph.schedule.check_updates()  # an updated parameter may have been unfrozen
        self._entry_of_call.clear()
        if self._optimizer and self._optimizer.revision() != self._revision:
            self._entries.clear()
            self._watch()
        self._watcher.place(self._engine)
        version, moves = self._watcher.version, self._watcher.moves()
        if moves != self._moves:
            self._entries.clear()
        parameters = self._graph.schedule.parameters
        self._trainable = frozenset(
            slot for slot, p in parameters.items() if p.requires_grad and p in self._chosen
        )
        self._provenance = self._engine.provenance()
        self._version, self._moves = version, moves

    def _plan(self, variant: Variant) -> _Entry:
        """If nothing else fits the budget, it has scans recompute their saves."""
        try:
            return self._record(variant, lean=False)
        except BudgetError as error:
            if not self._graph.schedule.has_loops:
                raise
            plain = error
        try:
            return self._record(variant, lean=True)
        except BudgetError as error:
            raise min(plain, error, key=lambda it: it.least_bytes) from None

    def _record(self, variant: Variant, lean: bool) -> _Entry:
        graph, parameters = self._graph, self._graph.schedule.parameters
        recorder = Recorder(
            graph.schedule, self._engine, self._saved, graph.rng, variant, rank=self._rank
        )
        recorder.forward(lean=lean)
        recorder.copy_outputs()
        written = {out.buffer for it in recorder.updates for out in it.outs}
        updates = graph.schedule.updates
        statistics = [
            p.state for p in parameters.values() if p in updates or p.state.tensor.buffer in written
        ]
        if self._transforms:
            grads = {parameters[s]: grad for s, grad in recorder.backward(seeded=False).items()}
            for transform in self._transforms:
                grads = transform(recorder, grads)
        recorder.commit()
        self._saved.release()
        plan = make_plan(recorder.finish(), self._engine, self._budget)
        versions = [p.version for p in (*updates, *recorder.updated)]
        return _Entry(plan, [self._calls, *versions], statistics)

    def _workspace_for(self, plan: Plan) -> Workspace:
        if self._workspace is None or self._workspace.nbytes < plan.peak_bytes:
            for entry in self._entries.values():
                entry.run = None
            self._workspace = None  # first, so that the larger one can take its place
            self._workspace = self._engine.arena.adopt(plan.peak_bytes, "compiled workspace")
        return Workspace(self._workspace, plan.offsets)
