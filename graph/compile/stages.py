"""Moves buffers apart, so that the replay can run independent launches side by side.

Placement reuses a range as soon as it is free, which makes a launch wait for the one before it
though it needs none of its results. Such buffers move to other gaps, and the peak never rises.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graph.compile.ir import Buffer, Trace, is_kernel, touched
from graph.engines import _kernels
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch

_MOST_BUFFERS = 4000  # each move looks at them all

Spans = Mapping[Buffer, list[int]]


def spread_out(trace: Trace, spans: Spans, offsets: Mapping[Buffer, int]) -> dict[Buffer, int]:
    if len(offsets) > _MOST_BUFFERS:
        return dict(offsets)
    layout = _Layout(trace, spans, offsets)
    for first, stop in _stages(trace.instructions):
        for at in range(first + 1, stop):
            if not layout.join(first, at):
                first = at
    return layout.offsets


def _stages(code: list[Launch]) -> Iterator[tuple[int, int]]:
    """The runs of launches that the replay would overlap if no two buffers shared a byte."""
    first = 0
    read: set[Any] = set()
    written: set[Any] = set()
    for at, it in enumerate(code):
        ins = {t.buffer for t in it.ins if t is not None} if is_kernel(it) else set()
        outs = {t.buffer for t in it.outs if t is not None} if is_kernel(it) else set()
        may_join = outs and written and not KERNELS[code[at - 1].kernel].checks
        if not may_join or ins & written or outs & written or outs & read:
            if at - first > 1 and _is_worth_a_job(code[first:at]):
                yield first, at
            first, read, written = at, set(), set()
        read |= ins
        written |= outs
    if len(code) - first > 1 and _is_worth_a_job(code[first:]):
        yield first, len(code)


def _is_worth_a_job(stage: list[Launch]) -> bool:
    sizes = [sum([t.size for t in (*it.outs, *it.ins) if t is not None]) for it in stage]
    return sum(sizes) - max(sizes) >= _kernels.LEAST_OVERLAP


class _Layout:
    def __init__(self, trace: Trace, spans: Spans, offsets: Mapping[Buffer, int]) -> None:
        self.offsets = dict(offsets)
        self._code, self._spans = trace.instructions, spans
        self._numbers = {buffer: i for i, buffer in enumerate(self._spans)}
        rows = [(offsets[it], it.footprint, *span) for it, span in self._spans.items()]
        self._starts, self._sizes, self._firsts, self._lasts = (
            np.array(rows, np.int64).reshape(-1, 4).T.copy()
        )
        self._peak = (self._starts + self._sizes).max(initial=0)

    def join(self, first: int, at: int) -> bool:
        """Separates the buffers that start at `at` from those that end in the launches since
        `first`, if there is room."""
        spans = self._spans
        born = [it for it in touched(self._code[at]) if spans[it][0] == at]
        ended = [it for early in self._code[first:at] for it in touched(early) if spans[it][1] < at]
        numbers = [self._numbers[it] for it in born]
        self._firsts[numbers] = first
        for new in born:
            for old in ended:
                smaller, larger = sorted((old, new), key=lambda it: it.nbytes)
                if self._collide(old, new) and not (self._move(smaller) or self._move(larger)):
                    self._firsts[numbers] = at
                    return False
        return True

    def _collide(self, a: Buffer, b: Buffer) -> bool:
        return -a.nbytes < self.offsets[a] - self.offsets[b] < b.nbytes

    def _move(self, buffer: Buffer) -> bool:
        """Puts it in the narrowest gap that is free all its life."""
        i = self._numbers[buffer]
        live = (self._firsts <= self._lasts[i]) & (self._lasts >= self._firsts[i])
        live[i] = False
        starts = self._starts[live]
        order = starts.argsort()
        floors = np.append(0, np.maximum.accumulate((starts + self._sizes[live])[order]))
        gaps = np.append(starts[order], self._peak) - floors
        (wide,) = (gaps >= buffer.footprint).nonzero()
        if len(wide):
            self.offsets[buffer] = self._starts[i] = int(floors[wide[gaps[wide].argmin()]])
        return bool(len(wide))
