"""A compiled step that every rank of a communicator calls, each on its own share of the batch."""

from __future__ import annotations

import zlib
from typing import Any
from weakref import WeakKeyDictionary

from graph.compile.plan import Plan
from graph.compile.ranks import Ranks
from graph.compile.recorder import Updater
from graph.compile.step import Source, Step
from graph.core.state import State
from graph.engines.errors import GraphError
from graph.engines.launch import Phase


class SharedStep(Step):
    def __init__(
        self,
        graph: Source,
        optimizer: Updater | None,
        accumulate: int,
        memory_budget: int | str | None,
        comm: Any,
    ) -> None:
        self._ranks = ranks = Ranks(comm)
        self._parameters = list(graph.schedule.parameters.values())
        self._written: WeakKeyDictionary[Plan, list[State]] = WeakKeyDictionary()

        def start() -> None:
            if optimizer is None:
                raise GraphError("comm needs an optimizer: it averages gradients for an update")
            Step.__init__(self, graph, optimizer, False, accumulate, memory_budget, ranks)
            states = [graph.rng, *(p.state for p in self._parameters), *optimizer.moments()]
            layout = [self._accumulate, *(state.tensor.spec for state in states)]
            ranks.meet(zlib.crc32(repr(layout).encode()))
            ranks.broadcast(states)
            for parameter in self._parameters:
                parameter.version.cell.value += 1

        ranks.together(start)

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        call = super().__call__
        outputs = self._ranks.together(lambda: call(*args, **inputs))
        if self.accumulated == 0:
            # Running statistics followed each rank's own data. All go on from those of rank 0.
            self._ranks.broadcast(self._statistics())
        return outputs

    def _statistics(self) -> list[State]:
        """What the latest plan writes, of the parameters that do not train."""
        if self.plan not in self._written:
            commits = [it for it in self.plan.trace.instructions if it.phase is Phase.UPDATE]
            written = {id(out.buffer) for it in commits for out in it.outs if out}
            frozen = [p.state for p in self._parameters if not p.requires_grad]
            self._written[self.plan] = [it for it in frozen if id(it.tensor.buffer) in written]
        return self._written[self.plan]
