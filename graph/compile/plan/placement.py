"""Gives each buffer an offset, so that no two that are live at once overlap."""

from __future__ import annotations

from bisect import bisect_left, insort

import numpy as np

# Stacking is quadratic. Past this many buffers only the sweep runs.
_STACKING_LIMIT = 4000
_STACKINGS = 8


def profile(sizes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """The bytes that are live at each instruction."""
    changes = np.zeros(lasts.max(initial=0) + 2, np.int64)
    np.add.at(changes, firsts, sizes)
    np.subtract.at(changes, lasts + 1, sizes)
    return np.cumsum(changes[:-1])


def place(sizes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """The tightest of a few placements. It stops at one that is within 1% of the lower bound."""
    enough = 1.01 * profile(sizes, firsts, lasts).max()
    priorities = 1.0 * sizes * (lasts - firsts + 1)
    best = _sweep(sizes, firsts, lasts)
    for _ in range(_STACKINGS if len(sizes) <= _STACKING_LIMIT else 0):
        if (best + sizes).max(initial=0) <= enough:
            break
        offsets = _stack(sizes, firsts, lasts, np.lexsort((firsts, -priorities)))
        best = min(best, offsets, key=lambda candidate: (candidate + sizes).max())
        priorities[offsets + sizes > enough] *= 20  # those that stuck out go lower next time
    return best


def widest_gap(starts: np.ndarray, sizes: np.ndarray, end: int) -> tuple[int, int]:
    """The start and the size of the widest range below `end` between buffers that are all live."""
    order = starts.argsort()
    floors = np.append(0, (starts + sizes)[order])
    gaps = np.append(starts[order], end) - floors
    return int(floors[gaps.argmax()]), int(gaps.max())


def _stack(
    sizes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Each lies on top of those already placed that live when it does. The next is always the one
    that would lie lowest, and of several such the first in `order`."""
    sizes, firsts, lasts = sizes[order], firsts[order], lasts[order]
    offsets, floors = np.zeros_like(sizes), np.zeros_like(sizes)
    placed = np.iinfo(floors.dtype).max
    for _ in range(len(sizes)):
        i = floors.argmin()
        offsets[i], floors[i] = floors[i], placed
        rivals = (firsts <= lasts[i]) & (lasts >= firsts[i])
        np.maximum(floors, offsets[i] + sizes[i], out=floors, where=rivals)
    return offsets[np.argsort(order)]


def _sweep(sizes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """Allocates and frees in the order of time, by best fit."""
    count = len(sizes)
    times = np.concatenate((2 * firsts, 2 * lasts + 1))
    events = np.lexsort((np.concatenate((-lasts, lasts)), times))  # the longest-lived lie lowest
    heap, offsets, nbytes = _Heap(), [0] * count, sizes.tolist()
    for event in events.tolist():
        if nbytes[i := event % count]:
            if event < count:
                offsets[i] = heap.take(nbytes[i])
            else:
                heap.give(offsets[i], offsets[i] + nbytes[i])
    return np.array(offsets, np.int64)


class _Heap:
    def __init__(self) -> None:
        self._top = 0
        self._holes: list[tuple[int, int]] = []  # (size, start), sorted
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        fit = bisect_left(self._holes, (size, 0))
        if fit == len(self._holes):
            self._top += size
            return self._top - size
        start = self._holes[fit][1]
        if (end := self._remove(start)) > start + size:
            self._add(start + size, end)
        return start

    def give(self, start: int, end: int) -> None:
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            self._remove(start := self._start_of[start])
        if end == self._top:
            self._top = start
        else:
            self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        insort(self._holes, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._holes[bisect_left(self._holes, (end - start, start))]
        return end
