"""What the compiled steps of several graphs share, so that together they are one training step."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any, Protocol

from arena import Block, parse_size
from graph.compile.accumulation import AccumulateGrad, MeanOverCalls
from graph.compile.recorder import GradientTransform
from graph.compile.update import Updater, Updaters, apply_update
from graph.core.guard import Guard
from graph.core.parameter import Parameter
from graph.core.saver import SavedTensors
from graph.engines.base import Counter, Engine
from graph.engines.errors import GraphError


class Replicas(Protocol):
    """The processes that train one model together, this one among them."""

    rank: int
    size: int

    def all_reduce(self, optimizer: Updater) -> GradientTransform:
        """The stage that sums the gradients of them all."""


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
        replicas: Replicas | None = None,
    ) -> None:
        self.optimizer = optimizer = None if optimizers is None else Updaters(optimizers)
        self.accumulate = accumulate = whole_number(accumulate, "accumulate")
        if accumulate > 1 and optimizer is None:
            raise GraphError("accumulate needs an optimizer; backward=True already adds into .grad")
        self.engine, self.rank = engine, replicas.rank if replicas else 0
        self.budget = None if memory_budget is None else parse_size(memory_budget)
        self.saved = SavedTensors(engine.arena)
        self.guard = Guard(self.saved)
        self.transforms: list[GradientTransform] = []
        if optimizer:
            self.transforms = [
                MeanOverCalls(optimizer.params, accumulate * (replicas.size if replicas else 1)),
                *([replicas.all_reduce(optimizer)] if replicas else []),
                partial(apply_update, optimizer),
            ]
        elif backward:
            self.transforms = [AccumulateGrad(engine)]
        self.calls = Counter()
        self.waiting = {0: frozenset[Parameter]()}
        """By `accumulated`, the parameters that have a sum. A call fills in the next entry before
        it runs, so that raising `calls` is all that it takes to succeed."""
        self.steps = weakref.WeakSet[Any]()
        self._trainable: list[bool] = []
        self._workspace: Block | None = None
        for it in optimizer.members if optimizer else ():
            it.compiled_steps.add(self)

    @property
    def accumulated(self) -> int:
        """How many calls' gradients are waiting for the next update."""
        return self.calls.cell.value % self.accumulate

    def drop_accumulated(self) -> None:
        self.calls.cell.value = 0

    def check_trainable(self) -> None:
        trainable = [p.requires_grad for p in self.optimizer.params] if self.optimizer else []
        if self.accumulated and trainable != self._trainable:
            raise GraphError("requires_grad changed while gradients were being accumulated")
        self._trainable = trainable

    def workspace(self, nbytes: int) -> Block:
        """The one workspace. It grows to the largest plan, and then every plan is bound anew."""
        if self._workspace is None or self._workspace.nbytes < nbytes:
            for step in self.steps:
                step._unbind()
            self._workspace = None  # first, so that the larger one can take its place
            self._workspace = self.engine.arena.adopt(nbytes, "compiled workspace")
        return self._workspace
