"""Records and plans the calls of a compiled step, within its budget."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from graph.compile.plan import BudgetError, Plan
from graph.compile.record.recorder import Gradients, Recorder, Variant, Window
from graph.compile.replay.executable import EntryPoint, Workspace
from graph.compile.step.group import StepGroup
from graph.compile.update.row_updates import coalesced
from graph.core.collector import collecting_rarely
from graph.core.schedule import Schedule
from graph.core.state import State
from graph.engines.base import Counter
from graph.engines.launch import Machine
from graph.engines.tensor import Tensor


@dataclass(slots=True)
class Entry:
    """A plan, and what a step needs to run it."""

    plan: Plan
    counters: list[Counter]
    window: Window | None
    """What it leaves for the next call, if it only accumulates."""
    reached_inputs: list[str]
    bound: tuple[EntryPoint, Workspace] | None = None
    """A call reads it once, since `Arena.trim` in another thread may take it away."""
    last_used: int = 0


class Planner:
    """The gradients of the slots in `inputs` go to the caller. If the group has a weight, that is
    the schedule's last output."""

    def __init__(
        self, schedule: Schedule, rng: State, group: StepGroup, inputs: Collection[int], check: bool
    ) -> None:
        self._schedule, self._rng, self._group, self._inputs = schedule, rng, group, inputs
        self._check = check

    @collecting_rarely
    def plan(self, variant: Variant, machine: Machine) -> Entry:
        try:
            return self._fit(variant, machine)
        except BudgetError as error:
            errors = [error]
        # The least budget has to serve the other calls of `accumulate` too.
        for other in self._other_turns(variant):
            try:
                self._fit(other, machine)
            except BudgetError as error:
                errors.append(error)
        raise max(errors, key=lambda it: it.least_bytes)

    def _other_turns(self, variant: Variant) -> list[Variant]:
        """Those of the first, the middle and the last call between updates that differ from it."""
        if (accumulate := self._group.accumulate) == 1:
            return []
        recorder, grads, _ = self._record(variant, lean=False)
        self._group.saved.release()
        full = self._group.window_after(recorder, grads)
        turns = [(Window(), 0), *[(full, 0)] * (accumulate > 2), (full, accumulate)]
        variants = [variant._replace(window=window, calls=calls) for window, calls in turns]
        return [it for it in variants if it != variant]

    def _fit(self, variant: Variant, machine: Machine) -> Entry:
        """If nothing else fits the budget, it has scans recompute their saves."""
        try:
            return self._entry(variant, machine, lean=False)
        except BudgetError as error:
            if not self._schedule.has_loops:
                raise
            plain = error
        try:
            return self._entry(variant, machine, lean=True)
        except BudgetError as error:
            raise min(plain, error, key=lambda it: it.least_bytes) from None

    def _entry(self, variant: Variant, machine: Machine, lean: bool) -> Entry:
        group, schedule = self._group, self._schedule
        recorder, grads, returned = self._record(variant, lean)
        window = None if variant.calls else group.window_after(recorder, grads)
        plan = group.plan(recorder, grads, returned, machine)
        versions = [p.version for p in (*recorder.moved, *recorder.updated)]
        reached = [schedule.inputs[slot].name for slot in returned]
        return Entry(plan, [group.calls, *versions], window, reached)

    def _record(
        self, variant: Variant, lean: bool
    ) -> tuple[Recorder, Gradients, dict[int, Tensor]]:
        """Forward and backward. It returns the parameters' gradients, and then the inputs'."""
        group, schedule = self._group, self._schedule
        recorder = Recorder(
            schedule,
            group.engine,
            group.saved,
            self._rng,
            variant,
            place=(group.rank, group.ranks),
            check=self._check,
        )
        recorder.walker.coalesce = partial(coalesced, group.takes_rows)
        recorder.forward(lean=lean)
        if group.weight is not None:
            recorder.outputs, recorder.weight = recorder.outputs[:-1], recorder.outputs[-1]
        recorder.copy_outputs()
        found = recorder.backward(seeded=False) if group.transforms else {}
        returned = {slot: found.pop(slot) for slot in self._inputs if slot in found}
        return recorder, {schedule.parameters[slot]: t for slot, t in found.items()}, returned
