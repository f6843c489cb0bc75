"""What the compiled steps of several graphs share, so that together they are one training step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Protocol

from arena import Block, parse_size
from graph.compile.accumulation import AccumulateGrad, MeanOverCalls, Snapshots
from graph.compile.executable import EntryPoint, Executable, Workspace
from graph.compile.nonfinite import NormCheck, is_nonfinite
from graph.compile.plan import Plan, make_plan
from graph.compile.recorder import Gradients, GradientTransform, Recorder, Variant, Window
from graph.compile.update import Updater, Updaters, apply_update
from graph.core.guard import Guard
from graph.core.parameter import Parameter
from graph.core.saver import SavedTensors
from graph.core.schedule import Schedule
from graph.core.state import State
from graph.engines.base import Counter, Engine
from graph.engines.dtypes import INT64
from graph.engines.errors import BadIndexError, GraphError
from graph.engines.tensor import Tensor


class Replicas(Protocol):
    """The processes that train one model together, this one among them."""

    rank: int
    size: int

    def all_reduce(self, optimizer: Updaters, options: object) -> GradientTransform:
        """The stage that sums the gradients of them all. Their `options` must be equal."""

    def together(self, function: Callable[..., Any], *args: Any) -> Any:
        """Makes a call that runs that stage. If others have gradients that it lacks, it calls
        again, with a set of those parameters as one more argument."""


def whole_number(given: Any, what: str) -> int:
    if not isinstance(given, Integral) or int(given) < 1:
        raise GraphError(f"{what} must be a whole number from 1, not {given!r}")
    return int(given)


class StepGroup:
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
        replicas: Replicas | None = None,
    ) -> None:
        self.optimizer = optimizer = None if optimizers is None else Updaters(optimizers)
        self.accumulate = accumulate = whole_number(accumulate, "accumulate")
        self._check = NormCheck(on_nonfinite, lambda: bool(optimizer and optimizer.clips()))
        if optimizer is None:
            _check_needs_no_optimizer(accumulate, on_nonfinite, replicas)
        self.engine, self.rank = engine, replicas.rank if replicas else 0
        self._budget = None if memory_budget is None else parse_size(memory_budget)
        self.saved = SavedTensors(engine.arena)
        self.guard = Guard(self.saved)
        self.run = partial(replicas.together, self.guard.run) if replicas else self.guard.run
        """Runs a function that may update."""
        self.transforms: list[GradientTransform] = []
        if optimizer:
            options = accumulate, on_nonfinite
            self.transforms = [
                MeanOverCalls(optimizer.params, replicas.size if replicas else 1),
                *([replicas.all_reduce(optimizer, options)] if replicas else []),
                partial(apply_update, optimizer.members, check=self._check),
            ]
        elif backward:
            self.transforms = [AccumulateGrad(engine)]
        self.calls = Counter()
        self.windows = [Window(), Window()]
        """After an even and an odd count of calls. A call fills in the other one before it runs,
        so that raising `calls` is all that it takes to succeed."""
        self.skipped = 0
        """How many updates were not made, because their gradients were not finite."""
        self.updated = False
        """Whether the latest call or flush made an update."""
        self.steps = weakref.WeakSet[Any]()
        self._snapshots = Snapshots()
        self._trainable: list[bool] = []
        self._workspace: Block | None = None
        for it in optimizer.members if optimizer else ():
            it.compiled_steps.add(self)

    @property
    def accumulated(self) -> int:
        """How many calls' gradients are waiting for the next update."""
        return self.calls.cell.value % self.accumulate

    @property
    def window(self) -> Window:
        """What those calls have left."""
        return self.windows[self.accumulated & 1] if self.accumulated else Window()

    @property
    def grad_norm(self) -> float | None:
        return self._check.norm

    def drop_accumulated(self) -> None:
        self.calls.cell.value = 0

    def flush(self) -> None:
        self.updated = False
        if self.accumulated:
            self.run(self._flush)

    def check_trainable(self) -> None:
        trainable = [p.requires_grad for p in self.optimizer.params] if self.optimizer else []
        if self.accumulated and trainable != self._trainable:
            raise GraphError("requires_grad changed while gradients were being accumulated")
        self._trainable = trainable

    def plan(self, recorder: Recorder, grads: Gradients, returned: Mapping[int, Tensor]) -> Plan:
        """Records what follows the backward pass, and plans the whole. `returned` has, by slot, the
        gradients of inputs that go to the caller."""
        variant = recorder.variant
        if not variant.calls and self._check.stops:
            self._snapshots.take(recorder, recorder.written - variant.window.written)
        for transform in self.transforms:
            grads = transform(recorder, grads)
        recorder.commit()
        self.saved.release()
        return make_plan(recorder.finish(returned), self.engine, self._budget)

    def bind(self, plan: Plan, counters: Sequence[Counter]) -> EntryPoint:
        workspace = self.workspace(plan)
        return Executable(plan.trace, self.engine, workspace=workspace, counters=counters).entries[
            0
        ]

    def workspace(self, plan: Plan) -> Workspace:
        """The one workspace. It grows to the largest plan, and then every plan is bound anew."""
        if self._workspace is None or self._workspace.nbytes < plan.peak_bytes:
            for step in self.steps:
                step._unbind()
            self._workspace = None  # first, so that the larger one can take its place
            self._workspace = self.engine.arena.adopt(plan.peak_bytes, "compiled workspace")
        return Workspace(self._workspace, plan.offsets)

    def skip(self) -> None:
        """Undoes the calls that led to an update whose gradients are not finite."""
        self.saved.release()
        self.saved.roll_back()
        self._snapshots.restore(self.window.written)
        self.drop_accumulated()
        self.skipped += 1
        self._check.report()

    def _flush(self, elsewhere: frozenset[Parameter] = frozenset()) -> None:
        """It is the last call of a graph that has no nodes."""
        self.check_trainable()
        variant = Variant((), True, frozenset(), self.window, self.accumulated, elsewhere)
        recorder = Recorder(Schedule(()), self.engine, self.saved, State((2,), INT64), variant)
        plan, done = self.plan(recorder, {}, {}), Counter()
        try:
            self.bind(plan, [done, *(p.version for p in recorder.updated)])([], ())
        except BadIndexError as error:
            if not is_nonfinite(error):
                raise
            self.skip()
        finally:
            if done.cell.value:
                self.calls.cell.value, self.updated = 0, True


def _check_needs_no_optimizer(
    accumulate: int, on_nonfinite: str | None, replicas: Replicas | None
) -> None:
    if replicas:
        raise GraphError("comm needs an optimizer: it averages gradients for an update")
    if accumulate > 1:
        raise GraphError("accumulate needs an optimizer; backward=True already adds into .grad")
    if on_nonfinite is not None:
        raise GraphError("on_nonfinite needs an optimizer: it says what to do about an update")
