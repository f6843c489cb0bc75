"""Finds a compiled step's plan: it runs the passes, with as much recomputation as the step's size
and its budget call for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from arena import format_size
from graph.compile.ir import Trace
from graph.compile.passes.early_updates import with_early_updates
from graph.compile.passes.failures import mark_repeated_checks
from graph.compile.passes.heads import with_tiled_heads
from graph.compile.passes.keeping import Keeper
from graph.compile.passes.recompute import Recomputer, cost_of
from graph.compile.passes.simplify import remove_dead, share_common_subexpressions
from graph.compile.plan.plan import BudgetError, Plan, simplified
from graph.compile.plan.scratch import (
    on_one_thread,
    scratch_size,
    with_scratch,
    with_scratch_in_gaps,
)
from graph.engines.base import Engine
from graph.engines.launch import Launch, Machine, Phase

# A step this small runs in cache, where reading a saved value is quicker than making it again.
_SAVE_ALL_BELOW = 16 << 20
# A budget is given up after this many cuts, and this many plans, that give no lower peak.
_PATIENCE, _LEAST_PATIENCE = 24, 8
_INSTRUCTIONS_PER_CUT = 160
_RELAXATIONS = 6  # plans that are tried with less recomputation, once one fits
_PLACEMENTS = 4  # that are tried with larger scratch, before it only fills the gaps of the first


class _Candidate(NamedTuple):
    source: Trace
    """The trace before the passes, in which each launch of the plan has its `origin`."""
    plan: Plan

    @classmethod
    def of(cls, source: Trace, engine: Engine, machine: Machine) -> _Candidate:
        code = [it.with_operands(it.outs, it.ins) for it in source.instructions]
        for at, it in enumerate(code):
            it.origin = at
        trace = with_early_updates(simplified(replace(source, instructions=code)))
        return cls(source, Plan(with_scratch(trace, engine, machine)))

    def lowered(self, cuts: int) -> Trace | None:
        """Its source with more recomputation, if there can be any."""
        if not self.plan.trace.instructions:
            return None
        recomputer = Recomputer(self.source)
        fused = {it.origin: it for it in self.plan.trace.instructions}
        return recomputer.trace() if recomputer.lower(self._live()[1], fused, cuts) else None

    def relaxed(self, level: int) -> Trace | None:
        """Its source with less recomputation, if `level` bytes leave room for that."""
        origins, live = self._live()
        freed = {buffer: origins[last] for buffer, (_, last) in self.plan.spans.items()}
        # A launch that was fused away counts as part of the one before it.
        owners = np.maximum.accumulate(np.arange(len(live)) * (live > 0))
        return Keeper(self.source, live[owners], freed).trace(level)

    def _live(self) -> tuple[list[int], np.ndarray]:
        """The position in the source of each launch, and the bytes that are live at each position.
        An update that moved up counts as part of the launch that follows it."""
        known, end = self.plan.live_bytes, len(self.source.instructions) - 1
        origins = [*[it.origin for it in self.plan.trace.instructions], end]
        origins = np.minimum.accumulate(origins[::-1])[::-1].tolist()
        live = np.zeros(end + 1, np.int64)
        np.maximum.at(live, origins[: len(known)], known)
        return origins, live


def make_plan(trace: Trace, engine: Engine, budget: int | None, machine: Machine) -> Plan:
    source, errors = mark_repeated_checks(remove_dead(share_common_subexpressions(trace))), []
    for tiled in with_tiled_heads(source, engine):
        try:
            return _fitted(tiled, engine, budget, machine).spread_out(machine[0] or 1)
        except BudgetError as error:
            errors.append(error)
    raise min(errors, key=lambda it: it.least_bytes)


def _fitted(source: Trace, engine: Engine, budget: int | None, machine: Machine) -> Plan:
    # What a budget can reach must not depend on the threads, so its search counts on one.
    start = machine if budget is None else on_one_thread(machine)
    first = _without_cheap_saves(source, partial(_Candidate.of, engine=engine, machine=start))
    return first.plan if budget is None else _Search(first, engine, machine, budget).plan()


def _without_cheap_saves(source: Trace, planned: Callable[[Trace], _Candidate]) -> _Candidate:
    """In a large step, it makes again what one pass over memory can, if that lowers the peak."""
    phases, plain = [it.phase for it in source.instructions], cache(partial(planned, source))
    if Phase.BACKWARD not in phases:
        return plain()
    # The saves alone bound the plain plan from below, and often there is no need to make that.
    turn, spans = phases.index(Phase.BACKWARD), source.lifetimes()
    saved = sum(it.footprint for it, (first, last) in spans.items() if first < turn <= last)
    if saved < _SAVE_ALL_BELOW and plain().plan.lower_bound < _SAVE_ALL_BELOW:
        return plain()
    recomputer = Recomputer(source)
    recomputer.drop_cheap(turn, least_bytes=32 << 10)
    bound = (leaner := planned(recomputer.trace())).plan.lower_bound
    return leaner if bound < saved or bound < plain().plan.lower_bound else plain()


class _Search:
    """Recomputes until a plan fits with all its threads. If none does, it gives up threads.

    It tries the same plans whatever the budget and the threads, and succeeds if one of them fits on
    one thread. So the smallest peak that a failure reports succeeds on any number of threads.
    """

    def __init__(self, first: _Candidate, engine: Engine, machine: Machine, budget: int) -> None:
        self._first, self._engine, self._machine, self._budget = first, engine, machine, budget
        # A longer trace takes longer to plan and needs more cuts, so it gets more for each plan.
        self._cuts = 1 + len(first.source.instructions) // _INSTRUCTIONS_PER_CUT

    def plan(self) -> Plan:
        budget = self._budget
        tried: list[_Candidate] = []
        for it in self._ever_leaner():
            worth_trying = not tried or it.plan.lower_bound <= budget
            if worth_trying and (full := self._with_all_threads(it.plan)).fits(budget):
                return self._relaxed(it._replace(plan=full), self._machine) if tried else full
            tried.append(it)
        possible = [it for it in tried if it.plan.lower_bound <= budget]
        for it in sorted(possible, key=lambda it: self._time(it.plan)):
            if it.plan.fits(budget):
                return self._widened(self._relaxed(it, on_one_thread(self._machine)))
        raise _no_fit([it.plan for it in tried], budget)

    def _ever_leaner(self) -> Iterator[_Candidate]:
        """Lowers the highest points of the memory profile, again and again."""
        it, stalled, lowest = self._first, 0, self._first.plan.lower_bound
        while True:
            yield it
            given_up = stalled * self._cuts >= _PATIENCE and stalled >= _LEAST_PATIENCE
            if given_up or not (source := it.lowered(self._cuts)):
                return
            it = _Candidate.of(source, self._engine, on_one_thread(self._machine))
            stalled = 0 if it.plan.lower_bound < lowest else stalled + 1
            lowest = min(lowest, it.plan.lower_bound)

    def _relaxed(self, it: _Candidate, machine: Machine) -> Plan:
        """From a plan that fits on `machine`, one that still does and recomputes less. It takes no
        room that all threads would need."""
        level = budget = self._budget
        for attempt in range(_RELAXATIONS):
            if not (source := it._replace(plan=self._with_all_threads(it.plan)).relaxed(level)):
                break
            plan = (relaxed := _Candidate.of(source, self._engine, machine)).plan
            if plan.fits(budget):
                it = relaxed
            else:  # placement lost too much in gaps, or fusion went another way than was expected
                excess = (plan.peak_bytes - budget) * 2**attempt // 4
                level = min(level, plan.lower_bound) - excess
        return it.plan

    def _with_all_threads(self, plan: Plan) -> Plan:
        if self._machine == on_one_thread(self._machine):
            return plan
        return Plan(with_scratch(plan.trace, self._engine, self._machine))

    def _time(self, plan: Plan) -> float:
        """An estimate, in which a launch that has room for half its scratch takes twice as long."""
        code, threads = self._with_all_threads(plan).trace.instructions, self._machine[0] or 1
        return sum(
            cost_of(it) * min(max(scratch_size(it) / max(room, 1), 1), threads)
            for it, room in zip(code, _rooms(plan, self._budget))
        )

    def _widened(self, plan: Plan) -> Plan:
        """Gives each launch of a plan that fits as many threads as there is room for."""
        engine, machine, budget, level = self._engine, self._machine, self._budget, self._budget
        for _ in range(_PLACEMENTS):
            wide = Plan(with_scratch(plan.trace, engine, machine, _rooms(plan, level)))
            if wide.fits(budget):
                plan = wide
                break
            level -= wide.peak_bytes - budget  # what placement loses in gaps
        return Plan(*with_scratch_in_gaps(plan.trace, plan.offsets, engine, machine, budget))


def _rooms(plan: Plan, level: int) -> list[int]:
    """For each instruction, the scratch with which `level` bytes would be live there."""
    pairs = zip_longest(plan.trace.instructions, plan.live_bytes.tolist(), fillvalue=0)
    return [level - live + scratch_size(it) for it, live in pairs if isinstance(it, Launch)]


def _no_fit(tried: list[Plan], budget: int) -> BudgetError:
    least = tried[0].peak_bytes
    for plan in sorted(tried, key=lambda plan: plan.lower_bound):
        least = plan.peak_bytes if plan.fits(least) else least
    error = BudgetError(
        f"no plan fits memory_budget={format_size(budget)}: the smallest peak found is "
        f"{format_size(least)} ({least} bytes). Raise the budget, or use a smaller batch with "
        "accumulate"
    )
    error.least_bytes = least
    return error
