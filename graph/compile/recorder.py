"""Traces one whole step: the walker's forward and backward, then the use of the gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from graph.compile.ir import Phase, Trace, fills
from graph.compile.tracer import Tracer
from graph.core.parameter import Parameter, accumulation, deposit
from graph.core.saver import Ledger
from graph.core.schedule import Schedule
from graph.core.state import State
from graph.core.walker import Walker
from graph.engines.base import Engine, Launch
from graph.engines.tensor import Spec, Tensor


class Updater(Protocol):
    """What the compiler needs of an optimizer."""

    params: list[Parameter]

    def states(self) -> list[State]: ...

    def updates(
        self, engine: Engine, storage: Engine, grads: Mapping[Parameter, Tensor]
    ) -> list[Launch]: ...


class Variant(NamedTuple):
    """All that a trace depends on, apart from the graph."""

    specs: tuple[Spec, ...]
    training: bool
    trainable: frozenset[int]
    first: bool
    """No gradients have been accumulated yet."""
    last: bool
    """This call updates."""


class Recorder:
    def __init__(
        self,
        schedule: Schedule,
        engine: Engine,
        ledger: Ledger,
        rng: State,
        optimizer: Updater | None,
        backward: bool,
        accumulate: int,
    ) -> None:
        self._schedule, self._engine, self._ledger = schedule, engine, ledger
        self._optimizer, self._accumulate = optimizer, accumulate
        self._differentiates = backward or optimizer is not None
        self._tracer = Tracer(engine)
        self._walker = Walker(schedule, self._tracer, ledger, rng, engine)
        self._sums: dict[Parameter, State] = {}

    def trainable(self) -> frozenset[int]:
        """The slots of the parameters whose gradients the step uses."""
        if not self._differentiates:
            return frozenset()
        parameters = self._schedule.parameters
        chosen = set(self._optimizer.params if self._optimizer else parameters.values())
        return frozenset(slot for slot, p in parameters.items() if p.requires_grad and p in chosen)

    def record(self, variant: Variant) -> tuple[Trace, list[Parameter]]:
        """The trace, and the parameters that it updates."""
        tracer, walker = self._tracer, self._walker
        tracer.start()
        names = [leaf.name for leaf in self._schedule.inputs.values()]
        inputs = tuple(tracer.empty(*spec, name) for spec, name in zip(variant.specs, names))
        results, commits = walker.forward(list(inputs), variant.trainable, variant.training)
        # An output that is a parameter must be read before the update, and any must be contiguous.
        outputs = tuple(
            t if fills(t) else walker.own.copy(tracer.empty(*t.spec, "output"), t) for t in results
        )
        grads: dict[Parameter, Tensor] = {}
        if self._differentiates:
            tracer.phase = Phase.BACKWARD
            slots = sorted(variant.trainable)
            found = walker.backward(walker.unit_seed(outputs[0].spec), slots)
            grads = {self._schedule.parameters[slot]: g for slot, g in zip(slots, found) if g}
            commits += self._apply(grads, variant)
        tracer.commit(commits)
        self._ledger.release()
        updated = list(grads) if self._optimizer and variant.last else []
        return Trace(tracer.instructions, inputs, outputs), updated

    def _apply(self, grads: dict[Parameter, Tensor], variant: Variant) -> list[Launch]:
        tracer = self._tracer
        if self._optimizer is None:
            tracer.phase = Phase.COMMIT
            tracer.call(partial(_deposit, list(grads)), list(grads.values()), list, "gradients")
            return []
        if not variant.last:
            sums = [self._sum(p) for p in grads]
            return accumulation(sums, list(grads.values()), [not variant.first] * len(sums))
        if self._accumulate > 1:
            grads = {p: self._mean(self._sum(p), grad) for p, grad in grads.items()}
        return self._optimizer.updates(tracer, self._engine, grads)

    def _sum(self, parameter: Parameter) -> Tensor:
        if parameter not in self._sums:
            self._sums[parameter] = State(parameter.shape, parameter.dtype, self._engine)
        return self._sums[parameter].tensor

    def _mean(self, earlier: Tensor, grad: Tensor) -> Tensor:
        ctx = self._walker.own
        total = ctx.map("add", ctx.empty(*grad.spec), earlier, grad)
        return ctx.map("divide", ctx.empty(*grad.spec), total, self._accumulate)


def _deposit(parameters: Sequence[Parameter], engine: Engine, *grads: Tensor) -> list[Tensor]:
    deposit(engine, parameters, grads)
    return []
