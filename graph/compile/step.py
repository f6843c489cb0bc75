"""The callable that `Graph.compile` returns: a cache of plans over one workspace."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

from arena import Block, parse_size
from graph.compile.executable import Executable
from graph.compile.plan import Plan, make_plan
from graph.compile.profile import Profile, measure
from graph.compile.ranks import Ranks
from graph.compile.recorder import Recorder, Updater, Variant
from graph.core.feeds import Feeds
from graph.core.guard import Guard
from graph.core.saver import Ledger
from graph.core.schedule import Schedule
from graph.core.state import State
from graph.engines import settings
from graph.engines.base import Counter, Engine
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec

MAX_PLANS = 32


class Source(Protocol):
    """What the compiler needs of a graph."""

    schedule: Schedule
    feeds: Feeds
    engine: Engine
    rng: State

    @property
    def training(self) -> bool: ...


@dataclass
class _Entry:
    plan: Plan
    counters: list[Counter]
    executable: Executable | None = None


def _count(given: Any, what: str) -> int:
    if not isinstance(given, Integral) or int(given) < 1:
        raise GraphError(f"{what} must be a whole number from 1, not {given!r}")
    return int(given)


class Step:
    """Call it as `Graph.forward` is called. It plans on first meeting each set of shapes."""

    def __init__(
        self,
        graph: Source,
        optimizer: Updater | None,
        backward: bool,
        accumulate: int,
        memory_budget: int | str | None,
        ranks: Ranks | None = None,
    ) -> None:
        if optimizer is not None and not hasattr(optimizer, "steps"):
            raise GraphError(f"compile takes an optimizer from graph.optim, not {optimizer!r}")
        if optimizer and set(optimizer.params).isdisjoint(graph.schedule.parameters.values()):
            raise GraphError("the optimizer holds none of this graph's parameters")
        accumulate = _count(accumulate, "accumulate")
        if accumulate > 1 and optimizer is None:
            raise GraphError("accumulate needs an optimizer; backward=True already adds into .grad")
        self._graph, self._engine, self._accumulate = graph, graph.engine, accumulate
        self._budget = None if memory_budget is None else parse_size(memory_budget)
        self._ledger = Ledger(graph.engine.arena)
        self._guard = Guard(self._ledger)
        schedule = graph.schedule
        self._recorder = Recorder(
            schedule, graph.engine, self._ledger, graph.rng, optimizer, backward, accumulate, ranks
        )
        leaves: tuple[Any, ...] = (*schedule.parameters.values(), *schedule.constants.values())
        self._states = [graph.rng, *(leaf.state for leaf in leaves)]
        if optimizer:
            self._states += [*optimizer.hypers(), *optimizer.moments()]
        self._several = len(schedule.outputs) > 1
        self._calls = Counter()
        self._accumulating: frozenset[int] = frozenset()
        self._entries: OrderedDict[tuple[Any, ...], _Entry] = OrderedDict()
        self._workspace: Block | None = None
        self._latest: Plan | None = None
        self._generation: object = None
        self._assumed: tuple[frozenset[int], Any] = frozenset(), None
        self._shortcut: Callable[..., Any] | None = None
        if optimizer:
            optimizer.steps.add(self)

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        outputs = self._guard.run(self._step, args, inputs)
        return outputs if self._several else outputs[0]

    @property
    def plan(self) -> Plan:
        """The plan for the latest shapes."""
        if self._latest is None:
            raise GraphError("there is no plan yet: a step plans when it is first called")
        return self._latest

    @property
    def accumulated(self) -> int:
        """How many calls' gradients are waiting for the next update."""
        return self._calls.cell.value % self._accumulate

    def drop_accumulated(self) -> None:
        self._calls.cell.value = 0

    def profile(self, /, *args: Any, repeat: int = 10, **inputs: Any) -> Profile:
        """Times each kernel on these inputs. Parameters and all other state stay as they were."""
        return self._guard.run(self._profile, args, inputs, _count(repeat, "repeat"))

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if self._generation is settings.generation and self._shortcut:
            outputs = self._shortcut(args, kwargs)
            if outputs is not None:
                return outputs
        arrays, entry = self._prepare(args, kwargs)
        executable = entry.executable = entry.executable or self._bind(entry.plan, entry.counters)
        if self._accumulate == 1:
            self._shortcut = executable.shortcut
        outputs = executable.run(arrays)
        self._ledger.release()
        return outputs

    def _profile(self, args: tuple[Any, ...], kwargs: dict[str, Any], repeat: int) -> Profile:
        arrays, entry = self._prepare(args, kwargs)
        profile = measure(self._bind(entry.plan, []), self._engine, arrays, repeat)
        self._ledger.release()
        return profile

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], _Entry]:
        self._shortcut = None
        self._ledger.release()  # in a forked child, another thread's call may have stopped halfway
        bound = self._graph.feeds.bind(self._engine, args, kwargs)
        trainable, machine = self._assumptions()
        turn = self.accumulated
        if turn and trainable != self._accumulating:
            raise GraphError("requires_grad changed while gradients were being accumulated")
        self._accumulating = trainable
        specs = tuple([Spec(array.shape, dtype) for array, dtype in bound])
        last = turn == self._accumulate - 1
        variant = Variant(specs, self._graph.training, trainable, turn == 0, last)
        key = variant, machine
        if key not in self._entries:
            trace, updated = self._recorder.record(variant)
            plan = make_plan(trace, self._engine, self._budget)
            self._entries[key] = _Entry(plan, [self._calls, *(p.version for p in updated)])
            if len(self._entries) > MAX_PLANS:
                self._entries.popitem(last=False)
        self._entries.move_to_end(key)
        self._latest = self._entries[key].plan
        self._engine.announce()
        return [array for array, _ in bound], self._entries[key]

    def _assumptions(self) -> tuple[frozenset[int], Any]:
        """What a plan takes for granted: who trains, where state lies, what runs the kernels."""
        if self._generation is not settings.generation:
            for state in self._states:
                state.on(self._engine)
            generation = settings.generation
            moves = sum(state.moves for state in self._states)
            self._assumed = self._recorder.trainable(), (moves, *self._engine.provenance().values())
            self._generation = generation
        return self._assumed

    def _bind(self, plan: Plan, counters: list[Counter]) -> Executable:
        if self._workspace is None or self._workspace.nbytes < plan.peak_bytes:
            for entry in self._entries.values():
                entry.executable = None
            self._workspace = None  # first, so that the larger one can take its place
            self._workspace = self._engine.arena.adopt(plan.peak_bytes, "compiled workspace")
        return Executable(plan, self._engine, self._workspace, self._graph.feeds.names, counters)
