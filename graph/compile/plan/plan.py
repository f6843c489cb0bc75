"""A plan: a trace that has been through the passes, and an offset for every buffer."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from arena import format_size
from graph.compile.ir import Buffer, Trace
from graph.compile.passes.fusion import fuse
from graph.compile.passes.simplify import forward_copies, reuse_in_place
from graph.compile.plan import placement
from graph.compile.plan.picture import timeline_of
from graph.compile.plan.scratch import with_scratch
from graph.compile.plan.stages import spread_out
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.engines.launch import Machine


class BudgetError(GraphError):
    """No plan fits a step's `memory_budget`."""

    least_bytes: int = 0
    """The smallest budget that does, whatever the number of threads."""


class Allocation(NamedTuple):
    """A buffer's place in the workspace, and the first and last instruction at which it is live."""

    label: str
    offset: int
    nbytes: int
    first: int
    last: int


class Plan:
    """The instructions of a step for one set of shapes, and where their buffers lie.

    `lower_bound` is the most bytes that are live at once, so no placement could need fewer.
    """

    def __init__(self, trace: Trace, offsets: dict[Buffer, int] | None = None) -> None:
        self.trace = trace
        self.spans = self.trace.lifetimes()
        self.live_bytes = live_bytes(self.spans)
        self.lower_bound = int(self.live_bytes.max())
        self._offsets = offsets
        self._peak_bytes: int | None = None

    @property
    def offsets(self) -> dict[Buffer, int]:
        if self._offsets is None:
            self._offsets = pack(self.spans)[0]
        return self._offsets

    @property
    def peak_bytes(self) -> int:
        """The workspace that it needs: inputs, activations, gradients and scratch. Parameters,
        `.grad`, optimizer state and the sums of `accumulate` lie outside it."""
        if self._peak_bytes is None:
            ends = [start + buffer.footprint for buffer, start in self.offsets.items()]
            self._peak_bytes = max(ends, default=0)
        return self._peak_bytes

    @property
    def allocations(self) -> list[Allocation]:
        return [
            Allocation(buffer.label, self.offsets[buffer], buffer.nbytes, *span)
            for buffer, span in self.spans.items()
        ]

    @property
    def recomputed(self) -> int:
        """How many launches repeat an earlier one, to save memory."""
        return sum(it.repeat for it in self.trace.instructions)

    def spread_out(self, threads: int) -> Plan:
        """Lets independent launches overlap, as far as the peak leaves room."""
        if threads > 1:
            self._offsets = spread_out(self.trace, self.spans, self.offsets, threads)
            self._peak_bytes = None
        return self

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


def simplified(trace: Trace, spared: Collection[Buffer] = ()) -> Trace:
    """The passes that every plan goes through. None of them changes a bit of any result. No buffer
    in `spared` is merged with another."""
    return reuse_in_place(forward_copies(fuse(trace)), spared)


def optimize(trace: Trace, engine: Engine, spared: Collection[Buffer], machine: Machine) -> Trace:
    return with_scratch(simplified(trace, spared), engine, machine)
