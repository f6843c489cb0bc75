"""From a trace to a plan: the passes in their order, then an offset for every buffer."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from arena import format_size
from graph.compile import placement
from graph.compile.fusion import fuse
from graph.compile.ir import (
    Buffer,
    Trace,
    is_kernel,
)
from graph.compile.picture import timeline_of
from graph.compile.recompute import Cut
from graph.compile.simplify import (
    forward_copies,
    remove_dead,
    reuse_in_place,
    share_common_subexpressions,
)
from graph.engines.base import Engine
from graph.engines.dtypes import BOOL
from graph.engines.errors import GraphError
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor

# A step this small runs in cache, where reading a saved value is quicker than making it again.
_SAVE_ALL_BELOW = 16 << 20
_PATIENCE = 24  # rounds of recomputation with no lower peak, before a budget is given up


class BudgetError(GraphError):
    """No plan fits a step's `memory_budget`."""

    least_bytes: int = 0
    """The smallest budget that does."""


class Allocation(NamedTuple):
    """A buffer's place in the workspace, and the first and last instruction at which it is live."""

    label: str
    offset: int
    nbytes: int
    first: int
    last: int


class Plan:
    """The instructions of a step for one set of shapes, and where their buffers lie."""

    def __init__(self, trace: Trace, engine: Engine) -> None:
        code = [it.with_operands(it.outs, it.ins) for it in trace.instructions]
        for at, it in enumerate(code):
            it.origin = at
        self.trace = optimize(replace(trace, instructions=code), engine)
        self._spans = self.trace.lifetimes()
        self.live_bytes = live_bytes(self._spans)
        self.lower_bound = int(self.live_bytes.max())
        """The most bytes that are live at once: no placement could need fewer."""
        self._placed: tuple[dict[Buffer, int], int] | None = None

    def _place(self) -> tuple[dict[Buffer, int], int]:
        if self._placed is None:
            self._placed = pack(self._spans)
        return self._placed

    @property
    def offsets(self) -> dict[Buffer, int]:
        return self._place()[0]

    @property
    def peak_bytes(self) -> int:
        """The workspace that it needs: inputs, activations, gradients and scratch."""
        return self._place()[1]

    @property
    def allocations(self) -> list[Allocation]:
        return [
            Allocation(buffer.label, self.offsets[buffer], buffer.nbytes, *span)
            for buffer, span in self._spans.items()
        ]

    @property
    def recomputed(self) -> int:
        """How many launches repeat an earlier one, to save memory."""
        return sum(it.repeat for it in self.trace.instructions)

    def fits(self, budget: int) -> bool:
        return self.lower_bound <= budget and self.peak_bytes <= budget  # placing takes longer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draws it on a page if `path` ends in .html, or as Chrome trace events for .json."""
        timeline_of(self.trace, self.offsets).save(path)

    def __repr__(self) -> str:
        return (
            f"<Plan: {len(self.trace.instructions)} launches ({self.recomputed} recomputed), "
            f"peak {format_size(self.peak_bytes)}, lower bound {format_size(self.lower_bound)}>"
        )


def _columns(spans: dict[Buffer, list[int]]) -> np.ndarray:
    """The buffers' sizes, their first instructions, and their last."""
    rows = [(buffer.footprint, *span) for buffer, span in spans.items()]
    return np.array(rows, np.int64).reshape(-1, 3).T


def pack(spans: dict[Buffer, list[int]]) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer, and the bytes that they need together."""
    columns = _columns(spans)
    starts = placement.place(*columns)
    return dict(zip(spans, starts.tolist())), int((starts + columns[0]).max(initial=0))


def live_bytes(spans: dict[Buffer, list[int]]) -> np.ndarray:
    return placement.profile(*_columns(spans))


def optimize(trace: Trace, engine: Engine, spared: Collection[Buffer] = ()) -> Trace:
    """The passes that every plan goes through. None of them changes a bit of any result. No buffer
    in `spared` is merged with another."""
    return with_scratch(reuse_in_place(forward_copies(fuse(trace)), spared), engine)


def with_scratch(trace: Trace, engine: Engine) -> Trace:
    return replace(trace, instructions=[_with_scratch(it, engine) for it in trace.instructions])


def _with_scratch(it: Launch, engine: Engine) -> Launch:
    if not is_kernel(it):
        return it
    nbytes = engine.scratch_bytes(it)
    if nbytes == 0:
        return it
    scratch = Tensor(Buffer(nbytes, f"{it.label} scratch"), 0, (nbytes,), (1,), BOOL)
    return it.with_operands(it.outs, it.ins, scratch)


def make_plan(trace: Trace, engine: Engine, budget: int | None) -> Plan:
    trace = remove_dead(share_common_subexpressions(trace))
    plan = Plan(trace, engine)
    backward = [at for at, it in enumerate(trace.instructions) if it.phase is Phase.BACKWARD]
    if backward and plan.lower_bound >= _SAVE_ALL_BELOW:
        cut = Cut(trace, backward[0])
        leaner = cut.without(cut.cheap(least_bytes=32 << 10))
        if (other := Plan(leaner, engine)).lower_bound < plan.lower_bound:
            trace, plan = leaner, other
    return plan if budget is None else _fit(trace, plan, engine, budget)


def _fit(trace: Trace, plan: Plan, engine: Engine, budget: int) -> Plan:
    """Lowers the highest point of the memory profile, again and again.

    It tries the same plans in the same order whatever the budget, and stops at the first that fits.
    So the smallest peak that a failure reports is a budget that will succeed.
    """
    tried, stalled, lowest = [], 0, plan.lower_bound
    while not plan.fits(budget):
        tried.append(plan)
        code, stride = plan.trace.instructions, plan.lower_bound // 8
        if not code or stalled == _PATIENCE:
            raise _no_fit(tried, budget)
        cut = Cut(trace, code[min(int(plan.live_bytes.argmax()), len(code) - 1)].origin)
        if 0 < (excess := plan.lower_bound - budget) < stride:  # a shorter last stride may do
            closer = Plan(cut.without(cut.best(excess, excess)), engine)
            if closer.fits(budget):
                return closer
        if not (dropped := cut.best(stride // 4 + 1, plan.lower_bound)):
            raise _no_fit(tried, budget)
        trace = cut.without(dropped)
        plan = Plan(trace, engine)
        stalled = 0 if plan.lower_bound < lowest else stalled + 1
        lowest = min(lowest, plan.lower_bound)
    return plan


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
