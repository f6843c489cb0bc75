"""The callable that `Graph.compile` returns: a cache of plans over one workspace."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol

from graph.compile.plan import Plan
from graph.compile.plan.cache import RecentPlans
from graph.compile.profile import Profile, measure
from graph.compile.record.recorder import Variant
from graph.compile.replay.executable import EntryPoint, Workspace
from graph.compile.step.group import StepGroup, whole_number
from graph.compile.step.planner import Entry, Planner
from graph.compile.update.nonfinite import is_nonfinite
from graph.compile.update.weighting import explain_negative_weight
from graph.core.access import access_of
from graph.core.feeds import Feeds, Order, device_signature
from graph.core.fixed import fixed
from graph.core.journal import Journal
from graph.core.parameter import Parameter
from graph.core.schedule import Schedule
from graph.core.state import State, StateWatcher
from graph.core.transaction import Access, transaction
from graph.engines import runs
from graph.engines.base import Engine
from graph.engines.errors import BadIndexError, GraphError
from graph.engines.instructions import call_signature

_MAX_CALLS = 4096
_UNKNOWN = None, None


class Source(Protocol):
    """What the compiler needs of a graph."""

    schedule: Schedule
    feeds: Feeds
    engine: Engine
    rng: State
    _check: bool

    @property
    def training(self) -> bool: ...


def _access(step: Step) -> Access:
    graph, optimizer = step._graph, step._group.optimizer
    trained = optimizer.params if optimizer else ()
    return access_of(step._schedule, graph.rng, graph.training, trained)


@fixed(
    "optimizer backward accumulate memory_budget comm on_nonfinite weight",
    "call compile again, after step.flush() if calls are waiting",
)
class Step:
    """Call it as `Graph.forward` is called. It plans on first meeting each set of shapes.

    With `input_gradients`, a call returns after its outputs the gradients of `reached_inputs`.
    """

    def __init__(self, graph: Source, group: StepGroup, input_gradients: bool = False) -> None:
        parameters, optimizer = graph.schedule.parameters.values(), group.optimizer
        for it in optimizer.members if optimizer else ():
            if set(it.params).isdisjoint(parameters):
                name = type(it).__name__
                raise GraphError(f"the optimizer {name} holds none of this graph's parameters")
        if graph.engine is not group.engine:
            raise GraphError("the graphs of one step must be on one engine")
        self._graph, self._group, self._engine = graph, group, graph.engine
        vars(self).update(group.options)
        self._schedule, self._feeds = graph.schedule, graph.feeds
        if group.weight is not None:
            self._schedule = graph.schedule.with_output(group.weight)
            self._feeds = Feeds(self._schedule, graph.feeds.declared)
        self._saved, self._run = group.saved, group.run
        self._updates = optimizer is not None
        self._accumulate, self._calls = group.accumulate, group.calls
        self._chosen = set(
            optimizer.params if optimizer else parameters if group.transforms else ()
        )
        self._watch()
        self._moves = 0
        inputs = self._schedule.inputs if input_gradients else {}
        self._inputs = {slot: leaf for slot, leaf in inputs.items() if leaf.requires_grad}
        self._planner = Planner(self._schedule, graph.rng, group, self._inputs, graph._check)
        self._several = len(graph.schedule.outputs) != 1 or bool(self._inputs)
        self._trainable = frozenset[int]()
        self._journals: dict[Any, Journal] = {}
        self._entries = RecentPlans()
        self._entry_of_call: dict[tuple[Any, ...], tuple[Order, Entry]] = {}
        self._clock = 0
        self._latest: Entry | None = None
        self._provenance: dict[str, Any] = {}
        self._machine = self._engine.machine()
        group.steps.add(self)

    @transaction(_access)
    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        outputs = self._run(self._step, args, inputs)
        return tuple(outputs) if self._several else outputs[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has copies of the graph and the optimizer, and plans again."""
        return Step, (self._graph, self._group, bool(self._inputs))

    @property
    def training(self) -> bool:
        """That of its graph, where it is set."""
        return self._graph.training

    @training.setter
    def training(self, flag: bool) -> NoReturn:
        raise GraphError("a step follows the mode of its graph: set g.training in its place")

    @property
    def reached_inputs(self) -> list[str]:
        """The names of the inputs that require a gradient and got one from the latest call."""
        return self._latest.reached_inputs if self._latest else []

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
        return self._group.accumulated

    def drop_accumulated(self) -> None:
        """Forgets the gradients of the calls that are waiting."""
        self._group.drop_accumulated()

    @transaction(_access)
    def flush(self) -> None:
        """Updates with the mean gradient of the calls that are waiting, if there are any."""
        self._group.flush()

    @property
    def skipped(self) -> int:
        """How many updates were not made, because their gradients were not finite."""
        return self._group.skipped

    @property
    def grad_norm(self) -> float | None:
        """The norm of the latest update's gradients before clipping, even if it was skipped. It is
        None until then, and for a step that neither clips nor has `on_nonfinite`."""
        return self._group.grad_norm

    @transaction(_access)
    def profile(self, /, *args: Any, repeat: int = 10, **inputs: Any) -> Profile:
        """Times each kernel on these inputs. Parameters and all other state stay as they were, but
        custom nodes do run, and whatever they keep themselves is not put back."""
        return self._group.guard.run(self._profile, args, inputs, whole_number(repeat, "repeat"))

    def _step(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], elsewhere: Any = None
    ) -> list[Any]:
        group, saved, turn = self._group, self._saved, None
        saved.journals = self._journals  # the group's steps each have their own nodes
        group.updated = False
        if self._accumulate > 1:
            count = self._calls.cell.value % self._accumulate
            turn = group.windows[count & 1] if count else None, count + 1 == self._accumulate
        # Nearly every call is like an earlier one, and then it is enough to look that one up.
        if (signature := call_signature(args, kwargs)) is None:
            signature = device_signature(self._engine, args, kwargs)
        call = signature, self._graph.training, turn, elsewhere
        order, entry = self._entry_of_call.get(call, _UNKNOWN)
        if entry is not None and self._watcher.version == self._version and not saved.sets:
            arrays = (*args, *kwargs.values()) if kwargs else args
            arrays = arrays if order is None else order(arrays)
        else:
            arrays, entry = self._prepare(args, kwargs, elsewhere)
            if known := self._feeds.known.get(call[0]):
                self._entry_of_call[call] = known[0], entry
        if entry is not self._latest:
            self._use(entry)
        if runs.latest is not self._provenance:
            self._engine.announce(self._provenance)
        if entry.window is not None:
            group.windows[~count & 1] = entry.window
        run, workspace = entry.bound or self._bind(entry)
        try:
            outputs = run([], arrays)
        except BadIndexError as error:
            if not is_nonfinite(error):
                self._explain(error)
                raise
            group.skip()
            results = *entry.plan.trace.outputs, *entry.plan.trace.input_gradients
            outputs = [self._engine.memory.new_result(*t.spec) for t in results]
            self._engine.fetch([*zip(outputs, map(workspace.bind, results))])
            return outputs
        group.updated = self._updates and entry.window is None
        if saved.sets or saved.blocks:
            saved.release()
        return outputs

    def _profile(self, args: tuple[Any, ...], kwargs: dict[str, Any], repeat: int) -> Profile:
        self._saved.journals = self._journals
        arrays, entry = self._prepare(args, kwargs, None)
        self._engine.announce(self._provenance)
        workspace = self._group.workspace(entry.plan)
        try:
            profile = measure(entry.plan.trace, self._engine, workspace, arrays, repeat)
        except BadIndexError as error:
            if not is_nonfinite(error):
                self._explain(error)
                raise
            raise GraphError(
                "there is no update to time, because the gradients of these inputs are not finite"
            ) from None
        self._saved.release()
        return profile

    def _explain(self, error: BadIndexError) -> None:
        explain_negative_weight(error)
        self._schedule.add_source(error)

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], elsewhere: frozenset[Parameter] | None
    ) -> tuple[tuple[Any, ...], Entry]:
        """The inputs in order, and the entry for them, which it plans if need be."""
        self._saved.release()  # in a forked child, another thread's call may have stopped halfway
        arrays, (specs, shapes) = self._feeds.bind(self._engine, args, kwargs)
        if self._watcher.version != self._version:
            self._revalidate()
        if len(self._entry_of_call) >= _MAX_CALLS:
            self._entry_of_call.clear()
        calls = self._accumulate if self.accumulated + 1 == self._accumulate else 0
        variant = Variant(
            specs,
            self._graph.training,
            self._trainable,
            self._group.window,
            calls,
            elsewhere or frozenset(),
        )
        key = shapes, *variant[1:], self._schedule.evaluating(), self._machine
        plan = self._planner.plan
        if key not in self._entries and self._entries.add(key, plan(variant, self._machine)):
            self._entry_of_call.clear()
        self._use(self._entries[key])
        return arrays, self._entries[key]

    def _use(self, entry: Entry) -> None:
        self._latest = entry
        entry.last_used = self._clock = self._clock + 1

    def _bind(self, entry: Entry) -> tuple[EntryPoint, Workspace]:
        entry.bound = bound = self._group.bind(entry.plan, entry.counters)
        return bound

    def _unbind(self) -> None:
        for entry in list(self._entries.values()):
            entry.bound = None

    def _watch(self) -> None:
        schedule, optimizer = self._schedule, self._group.optimizer
        leaves: tuple[Any, ...] = (*schedule.parameters.values(), *schedule.constants.values())
        states = [self._graph.rng, *(leaf.state for leaf in leaves)]
        others = [*self._engine.settings, *schedule.scopes, self._group.resumed]
        if optimizer:
            states += [*(p.state for p in optimizer.params), *optimizer.moments()]
            others += optimizer.watched()
        self._watcher, self._version = StateWatcher(states, others), -1
        self._revision = optimizer.revision() if optimizer else 0

    def _revalidate(self) -> None:
        """Brings the state to this engine, and finds the parameters whose gradients it uses."""
        self._schedule.check_changes()
        self._entry_of_call.clear()
        self._group.begin()
        if (optimizer := self._group.optimizer) and optimizer.revision() != self._revision:
            self._entries.clear()
            self._watch()
        self._watcher.place(self._engine)
        version, moves = self._watcher.version, self._watcher.moves()
        if moves != self._moves:
            self._entries.clear()
        parameters = self._schedule.parameters
        self._trainable = frozenset(
            slot for slot, p in parameters.items() if p.requires_grad and p in self._chosen
        ).union(self._inputs)
        self._provenance, self._machine = self._engine.provenance(), self._engine.machine()
        self._version, self._moves = version, moves
