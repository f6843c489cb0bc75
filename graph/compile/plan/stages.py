"""Moves buffers apart, so that the replay can run independent launches side by side.

Placement reuses a range as soon as it is free, which makes a launch wait for the one before it
though it needs none of its results. Such buffers move to other gaps, and the peak never rises.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from graph.compile.ir import Buffer, Trace, touched
from graph.engines import _kernels
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch

_MOST_BUFFERS = 4000  # each move looks at them all

Spans = Mapping[Buffer, list[int]]


def spread_out(
    trace: Trace, spans: Spans, offsets: dict[Buffer, int], threads: int
) -> dict[Buffer, int]:
    code = trace.instructions
    runs = [(first, stop) for first, stop in _independent_runs(code) if stop - first > 1]
    stages = [(first, _worth_overlapping(code[first:stop], threads)) for first, stop in runs]
    if len(offsets) > _MOST_BUFFERS or not any(count for _, count in stages):
        return offsets
    layout = _Layout(trace, spans, offsets)
    for first, count in stages:
        for at in range(first + 1, first + count):
            if not layout.join(first, at):
                first = at
    return layout.offsets


def _independent_runs(code: list[Launch]) -> Iterator[tuple[int, int]]:
    """Launches that share no buffer that one of them writes. Only the last of a run can fail."""
    first, is_open = 0, False
    read: set[Any] = set()
    written: set[Any] = set()
    for at, it in enumerate(code):
        kernel = KERNELS.get(it.kernel)
        ins = {t.buffer for t in it.ins if t is not None} if kernel else set()
        outs = {t.buffer for t in it.outs if t is not None} if kernel else set()
        if is_open and kernel and written.isdisjoint(ins | outs) and read.isdisjoint(outs):
            read |= ins
            written |= outs
        else:
            yield first, at
            first, read, written = at, ins, outs
        is_open = kernel is not None and not kernel.checks
    yield first, len(code)


def _worth_overlapping(run: list[Launch], threads: int) -> int:
    """How many of its first launches the replay would overlap."""
    sizes = [sum([t.size for t in (*it.outs, *it.ins) if t is not None]) for it in run]
    del sizes[bisect_right([*accumulate(sizes)], threads * _kernels.MOST_OVERLAP) :]
    return len(sizes) if sum(sizes) - max(sizes, default=0) >= _kernels.LEAST_OVERLAP else 0


class _Layout:
    def __init__(self, trace: Trace, spans: Spans, offsets: Mapping[Buffer, int]) -> None:
        self.offsets = dict(offsets)
        self._code, self._spans = trace.instructions, spans
        self._numbers = {buffer: i for i, buffer in enumerate(self._spans)}
        rows = [(offsets[it], it.footprint, *span) for it, span in self._spans.items()]
        self._starts, self._sizes, self._firsts, self._lasts = (
            np.array(rows, np.int64).reshape(-1, 4).T.copy()
        )
        self._peak = int((self._starts + self._sizes).max(initial=0))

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
        starts, floor, gaps = self._starts[live], 0, []
        rivals = sorted(zip(starts.tolist(), (starts + self._sizes[live]).tolist()))
        size = buffer.footprint
        for start, end in (*rivals, (self._peak, 0)):
            if start - floor >= size:
                gaps.append((start - floor, floor))
            if end > floor:
                floor = end
        if gaps:
            self.offsets[buffer] = self._starts[i] = min(gaps)[1]
        return bool(gaps)
