"""A step's calls since its last update, and their way into and out of a file or a copy."""

from __future__ import annotations

import numpy as np

from graph.compile.record.recorder import Gradients, Recorder, Window
from graph.compile.update.nonfinite import NormCheck
from graph.compile.update.optimizers import Updaters
from graph.compile.update.weighting import Weighting
from graph.compile.update.window import Progress, Snapshots, SumOverCalls, drop_unclaimed
from graph.engines.base import Counter, Engine
from graph.engines.errors import GraphError, warn_user
from graph.engines.watch import Watched


class WaitingCalls:
    """The base of `StepGroup` that counts calls, and holds their sums until the update."""

    def __init__(
        self,
        engine: Engine,
        optimizer: Updaters | None,
        accumulate: int,
        check: NormCheck,
        weighting: Weighting | None,
        rank: int,
        ranks: int,
    ) -> None:
        self.optimizer, self.accumulate, self._check = optimizer, accumulate, check
        self.rank, self.ranks = rank, ranks
        self.calls = Counter()
        self.windows = [Window(), Window()]
        """The window after an even and after an odd count of calls. A call writes the one that is
        not in use before it runs, so that incrementing `calls` commits both at once."""
        self.skipped = 0
        """How many updates were not made, because their gradients were not finite."""
        self.resumed = Watched()
        """It changes when a load replaces the waiting calls."""
        self._totals = [weighting.total] if weighting else []
        self._sums = SumOverCalls([*(optimizer.params if optimizer else ()), *self._totals], engine)
        self._snapshots, self._token = Snapshots(engine), object()
        self._trainable: list[bool] = []
        self._other_rank = False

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

    def progress(self) -> Progress:
        """Its arrays are the step's own memory if that is on the host, and otherwise copies."""
        assert self.optimizer is not None
        params, (summed, written) = self.optimizer.params, self.window
        weights = [self._sums.sum_of(p).read() if p in summed else 0 for p in self._totals]
        trainable = self._trainable if self.accumulated else [p.requires_grad for p in params]
        return Progress(
            self._token,
            self.accumulate,
            self.accumulated,
            float(weights[0]) if weights else None,
            dict(zip(params, trainable)),
            {p: self._sums.sum_of(p).on_host() for p in params if p in summed},
            {state: self._snapshots.copy_of(state).on_host() for state in written},
            self.skipped,
            self.grad_norm,
            self.rank,
            self.ranks,
        )

    def _fits(self, record: Progress) -> bool:
        options = record.accumulate, record.weight is None
        same = self.optimizer is not None and record.trainable.keys() == {*self.optimizer.params}
        return same and options == (self.accumulate, not self._totals)

    def claim(self, step: object = None) -> None:
        """Registers the step with its optimizers, which from now on save and copy its progress. It
        resumes the first of their loaded records that fits, and has the token `step` if given."""
        members = self.optimizer.members if self.optimizer else []
        for member in members:
            member.compiled_steps[self] = None
        found = [it for it in members[0].unclaimed if self._fits(it)] if members else []
        if record := next((it for it in found if step in (None, it.step)), None):
            self.resume(record)
            for member in members:
                member.unclaimed[:] = [it for it in member.unclaimed if it.step is not record.step]

    def resume(self, record: Progress) -> None:
        assert self.optimizer is not None
        self.drop_accumulated()
        sums = record.sums | dict.fromkeys(self._totals, np.array(record.weight))
        for p, array in sums.items() if record.calls else ():
            self._sums.sum_of(p).write(array)
        for state, array in record.before.items():
            self._snapshots.copy_of(state).write(array)
        self.windows[record.calls & 1] = Window(frozenset(sums), frozenset(record.before))
        self._trainable = [record.trainable[p] for p in self.optimizer.params]
        self.skipped, self._check.norm = record.skipped, record.grad_norm
        place = record.rank, record.ranks
        self._other_rank = bool(record.calls) and place != (self.rank, self.ranks)
        self.calls.cell.value = record.calls
        self.resumed.changed()

    def begin(self) -> None:
        """Comes before a flush, and before a call that follows a change to the optimizer."""
        for it in self.optimizer.members if self.optimizer else ():
            it.check_compilable()
            drop_unclaimed(it.unclaimed)
        if self._other_rank:
            self._other_rank = False
            warn_user(
                f"rank {self.rank} goes on from gradients that were waiting on another rank, or "
                "among another number of ranks, so the next update is not that of the saved run: "
                "save a file for each rank, or save just after an update",
                RuntimeWarning,
            )
        trainable = [p.requires_grad for p in self.optimizer.params] if self.optimizer else []
        if self.accumulated and trainable != self._trainable:
            raise GraphError("requires_grad changed while gradients were being accumulated")
        self._trainable = trainable

    def window_after(self, recorder: Recorder, grads: Gradients) -> Window:
        """What a call leaves if it only accumulates."""
        summed, written = recorder.variant.window
        undone = recorder.written if self._check.stops else ()
        return Window(summed.union(grads, self._totals), written.union(undone))
