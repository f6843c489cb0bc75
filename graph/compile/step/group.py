"""What the compiled steps of several graphs share, so that together they are one training step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, Protocol

from arena import Block, parse_size
from graph.compile.ir import Trace
from graph.compile.plan import Plan
from graph.compile.plan.search import make_plan
from graph.compile.record.recorder import Gradients, GradientTransform, Recorder, Variant
from graph.compile.replay.executable import EntryPoint, Executable, Workspace
from graph.compile.step.waiting import WaitingCalls
from graph.compile.update.accumulate_grad import AccumulateGrad
from graph.compile.update.nonfinite import NormCheck, is_nonfinite
from graph.compile.update.optimizers import Updater, Updaters, apply_update
from graph.compile.update.weighting import Weighting
from graph.compile.update.window import divide_by_calls
from graph.core.collector import collecting_rarely
from graph.core.copies import AfterValues
from graph.core.guard import Guard
from graph.core.parameter import Parameter
from graph.core.saver import SavedTensors
from graph.core.schedule import Schedule
from graph.core.state import State
from graph.core.value import Value
from graph.engines.base import Counter, Engine
from graph.engines.dtypes import INT64
from graph.engines.errors import BadIndexError, GraphError
from graph.engines.launch import Machine
from graph.engines.tensor import Tensor


class AllReduceSpec(NamedTuple):
    """What a group asks of the ranks."""

    optimizer: Updaters
    parameters: Sequence[Parameter]
    """Those whose gradients are summed."""
    options: Mapping[str, object]
    """They must be equal on all ranks."""
    waiting: Callable[[], int]
    """Counts the calls since the last update, which must be equal too."""
    averages: bool
    """Whether the sums are divided by the number of all ranks' calls."""


class Replicas(Protocol):
    """The processes that train one model together, this one among them."""

    comm: Any
    rank: int
    size: int

    def all_reduce(self, spec: AllReduceSpec) -> GradientTransform:
        """The transform that sums the ranks' gradients."""

    def overlapped(self, trace: Trace, engine: Engine) -> Trace:
        """Adds to a planned trace the calls that start that transform's sums during backward. They
        take none of the plan's memory."""

    def run_collective(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function that runs that transform, as every rank does. If other ranks have
        gradients for more parameters, it calls it again with those as one more argument."""


def whole_number(given: Any, what: str) -> int:
    if not isinstance(given, Integral) or int(given) < 1:
        raise GraphError(f"{what} must be a whole number from 1, not {given!r}")
    return int(given)


class StepGroup(WaitingCalls):
    """The optimizer, the accumulated gradients and the workspace of one or more `Step`s.

    Their graphs are on one engine, and may reach different parameters. The group does not keep a
    step alive, and only one of them runs at a time.
    """

    def __init__(
        self,
        engine: Engine,
        optimizers: Updater | Sequence[Updater] | None = None,
        *,
        backward: bool = False,
        accumulate: int = 1,
        memory_budget: int | str | None = None,
        on_nonfinite: str | None = None,
        weight: Value | None = None,
        replicas: Replicas | None = None,
    ) -> None:
        self.options = {
            "optimizer": optimizers,
            "backward": backward,
            "accumulate": accumulate,
            "memory_budget": memory_budget,
            "comm": replicas and replicas.comm,
            "on_nonfinite": on_nonfinite,
            "weight": weight,
        }
        """As they were given."""
        optimizer = None if optimizers is None else Updaters(optimizers)
        accumulate = whole_number(accumulate, "accumulate")
        check = NormCheck(on_nonfinite, lambda: bool(optimizer and optimizer.clips()))
        if optimizer is None:
            _refuse_update_options(accumulate, on_nonfinite, replicas, weight)
        for it in optimizer.members if optimizer else ():
            it.check_compilable()
        if not isinstance(weight, Value | None):
            raise GraphError(
                "weight must be a value of the graph, such as x.shape[0] or a count of tokens, "
                f"not {weight!r}"
            )
        weighting = None if weight is None else Weighting()
        place = (replicas.rank, replicas.size) if replicas else (0, 1)
        super().__init__(engine, optimizer, accumulate, check, weighting, *place)
        self.engine, self.weight, self._replicas = engine, weight, replicas
        self._budget = None if memory_budget is None else parse_size(memory_budget)
        self.saved = SavedTensors(engine.arena)
        self.guard = Guard(self.saved)
        self.run = partial(replicas.run_collective, self.guard.run) if replicas else self.guard.run
        """Runs a function that may update."""
        self.agreed = {"accumulate": accumulate, "on_nonfinite": on_nonfinite}
        """The options that all ranks must have alike."""
        self.agreed["whether there is a weight"] = weight is not None
        self.transforms: list[GradientTransform] = [AccumulateGrad(engine)] if backward else []
        if optimizer:
            summed, cell = [*optimizer.params, *self._totals], self.calls.cell
            spec = AllReduceSpec(
                optimizer, summed, self.agreed, lambda: cell.value % accumulate, not weighting
            )
            over_ranks = [replicas.all_reduce(spec)] if replicas else []
            self.transforms = (
                [weighting.multiply, self._sums, *over_ranks, weighting.divide]
                if weighting
                else [self._sums, *(over_ranks or [divide_by_calls])]
            )
            self.transforms.append(partial(apply_update, optimizer.members, check))
        self.updated = False
        """Whether the latest call or flush made an update."""
        self.steps = weakref.WeakSet[Any]()
        self._workspace: Block | None = None
        engine.arena.on_trim(self._drop_workspace)

    def __reduce__(self) -> tuple[Any, ...]:
        options = {**self.options}
        if options.pop("comm") is not None:
            raise GraphError(
                "a step with comm cannot be copied or pickled: copy its graph and its optimizer, "
                "and compile those on every rank"
            )
        weights = [] if self.weight is None else [self.weight]
        return _copied, (self.engine, AfterValues(options, weights), self._token)

    def takes_rows(self, p: Parameter) -> bool:
        """Weights and sums over calls or ranks need dense gradients."""
        alone = self.accumulate == 1 and self.options["comm"] is None and self.weight is None
        return bool(alone and self.optimizer and self.optimizer.takes_rows(p, self._check.stops))

    def flush(self) -> None:
        self.updated = False
        if self.accumulated or self.ranks > 1:  # another rank may have calls waiting
            self.run(self._flush)

    def plan(
        self, recorder: Recorder, grads: Gradients, returned: Mapping[int, Tensor], machine: Machine
    ) -> Plan:
        """Records what follows the backward pass, and plans the whole. `returned` has, by slot, the
        gradients of inputs that go to the caller."""
        variant = recorder.variant
        if not variant.calls and self._check.stops:
            self._snapshots.take(recorder, recorder.written - variant.window.written)
        for transform in self.transforms:
            grads = transform(recorder, grads)
        recorder.commit()
        self.saved.release()
        return make_plan(recorder.finish(returned), self.engine, self._budget, machine)

    @collecting_rarely
    def bind(self, plan: Plan, counters: Sequence[Counter]) -> tuple[EntryPoint, Workspace]:
        workspace, replicas = self.workspace(plan), self._replicas
        trace = replicas.overlapped(plan.trace, self.engine) if replicas else plan.trace
        executable = Executable(trace, self.engine, workspace=workspace, counters=counters)
        return executable.entries[0], workspace

    def workspace(self, plan: Plan) -> Workspace:
        """The one workspace. It grows to the largest plan, and then every plan is bound anew."""
        if (block := self._workspace) is None or block.nbytes < plan.peak_bytes:
            del block
            self._drop_workspace()  # first, so that the larger one can take its place
            self._workspace = block = self.engine.arena.adopt(plan.peak_bytes, "compiled workspace")
        return Workspace(block, plan.offsets)

    def _drop_workspace(self) -> None:
        """Nothing in it outlasts a call, and a call that is running keeps it until its end."""
        self._workspace = None
        for step in list(self.steps):
            step._unbind()

    def skip(self) -> None:
        """Undoes the calls that led to an update whose gradients are not finite."""
        self.saved.release()
        self.saved.roll_back()
        self._snapshots.restore(written := self.window.written)
        for step in self.steps:  # a forward that saw the undone values cannot run backward
            for p in step._schedule.parameters.values():
                p.version.cell.value += p.state in written
        self.drop_accumulated()
        self.skipped += 1
        self._check.report()

    def _flush(self, elsewhere: frozenset[Parameter] = frozenset()) -> None:
        """It is planned and run as the updating call of a graph that has no nodes."""
        self.begin()
        machine = self.engine.machine()
        variant = Variant((), True, frozenset(), self.window, self.accumulated, elsewhere)
        recorder = Recorder(Schedule(()), self.engine, self.saved, State((2,), INT64), variant)
        plan, done = self.plan(recorder, {}, {}, machine), Counter()
        try:
            self.bind(plan, [done, *(p.version for p in recorder.updated)])[0]([], ())
        except BadIndexError as error:
            if not is_nonfinite(error):
                raise
            self.skip()
        finally:
            if done.cell.value and variant.calls:
                self.calls.cell.value, self.updated = 0, True


def _copied(engine: Engine, options: dict[str, Any], token: object) -> StepGroup:
    group = StepGroup(engine, options.pop("optimizer"), **options)
    group.claim(token)
    return group


def _refuse_update_options(
    accumulate: int, on_nonfinite: str | None, replicas: Replicas | None, weight: object
) -> None:
    if replicas:
        raise GraphError("comm needs an optimizer: it averages gradients for an update")
    if accumulate > 1:
        raise GraphError("accumulate needs an optimizer; backward=True already adds into .grad")
    if weight is not None:
        raise GraphError("weight needs an optimizer: it weighs a call's gradient in an update")
    if on_nonfinite is not None:
        raise GraphError("on_nonfinite needs an optimizer: it says what to do about an update")
