"""Traces one whole step: the walker's forward and backward, then the use of the gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

from graph.compile.ir import Trace, fills
from graph.compile.ranks import Ranks
from graph.compile.tracer import Tracer
from graph.core.parameter import Parameter, accumulation, deposit
from graph.core.saver import Ledger
from graph.core.schedule import Schedule
from graph.core.state import State
from graph.core.walker import Walker
from graph.engines.base import Engine
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Spec, Tensor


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
        ranks: Ranks | None,
    ) -> None:
        self._schedule, self._engine, self._ledger = schedule, engine, ledger
        self._optimizer, self._accumulate, self._ranks = optimizer, accumulate, ranks
        self._differentiates = backward or optimizer is not None
        self._tracer = Tracer(engine)
        self._walker = Walker(schedule, self._tracer, ledger, rng, engine)
        if ranks:
            for ctx in self._walker.contexts:
                ctx.stream += ranks.rank * schedule.streams  # no two ranks draw the same masks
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
        inputs = tuple(tracer.memory.empty(*spec, name) for spec, name in zip(variant.specs, names))
        results, commits = walker.forward(list(inputs), variant.trainable, variant.training)
        # An output that is a parameter must be read before the update, and any must be contiguous.
        outputs = tuple(
            t if fills(t) else walker.own.copy(tracer.memory.empty(*t.spec, "output"), t)
            for t in results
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
            tracer.phase = Phase.UPDATE
            tracer.call(partial(_deposit, list(grads)), list(grads.values()), list, "gradients")
            return []
        if variant.last:
            grads = {p: self._share_of_mean(p, grad) for p, grad in grads.items()}
        if self._ranks:
            summed = self._sum_over_ranks(
                self._ranks, self._optimizer, grads if variant.last else {}
            )
            grads = summed or grads
        if variant.last:
            return self._optimizer.updates(tracer, self._engine, grads)
        sums = [self._sum(p) for p in grads]
        return accumulation(sums, list(grads.values()), [not variant.first] * len(sums))

    def _sum(self, parameter: Parameter) -> Tensor:
        if parameter not in self._sums:
            self._sums[parameter] = State(parameter.shape, parameter.dtype, self._engine)
        return self._sums[parameter].tensor

    def _share_of_mean(self, parameter: Parameter, grad: Tensor) -> Tensor:
        ctx, count = self._walker.own, self._accumulate * (self._ranks.size if self._ranks else 1)
        if self._accumulate > 1:
            grad = ctx.map("add", ctx.empty(*grad.spec), self._sum(parameter), grad)
        return ctx.map("divide", ctx.empty(*grad.spec), grad, count) if count > 1 else grad

    def _sum_over_ranks(
        self, ranks: Ranks, optimizer: Updater, grads: dict[Parameter, Tensor]
    ) -> dict[Parameter, Tensor]:
        """Gathers the gradients into one flat region for each dtype, and all-reduces that."""
        ctx, regions, views = self._walker.own, [], {}
        for dtype in dict.fromkeys(grad.dtype for grad in grads.values()):
            group = {p: grad for p, grad in grads.items() if grad.dtype == dtype}
            region, start = ctx.empty((sum(grad.size for grad in group.values()),), dtype), 0
            for p, grad in group.items():
                views[p] = ctx.copy(
                    ctx.reshape(region.narrow(0, start, grad.size), grad.shape), grad
                )
                start += grad.size
            regions.append(region)
        self._tracer.phase = Phase.UPDATE
        self._tracer.call(
            lambda *given: ranks.sum(optimizer.fingerprint(), *given), regions, list, "all-reduce"
        )
        return views


def _deposit(parameters: Sequence[Parameter], engine: Engine, *grads: Tensor) -> list[Tensor]:
    deposit(engine, parameters, grads)
    return []
