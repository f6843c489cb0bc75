"""Gives each buffer an offset, so that no two that are live at once overlap."""

from __future__ import annotations

from bisect import bisect_left, insort

import numpy as np

# Greedy placement is quadratic. Past this many buffers only the sweep runs.
_GREEDY_LIMIT = 4000


def profile(sizes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """The bytes that are live at each instruction."""
    changes = np.zeros(lasts.max(initial=0) + 2, np.int64)
    np.add.at(changes, firsts, sizes)
    np.subtract.at(changes, lasts + 1, sizes)
    return np.cumsum(changes[:-1])


def place(sizes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """The tightest of a few placements. It stops at one that is within 1% of the lower bound."""
    enough = 1.01 * profile(sizes, firsts, lasts).max()
    lengths = lasts - firsts + 1
    orders = (
        (-lengths, -sizes),
        (-sizes, -lengths),
        (firsts, -1.0 * sizes * lengths),
        (-sizes, -lasts),
    )
    best = _sweep(sizes, firsts, lasts)
    for keys in orders if len(sizes) <= _GREEDY_LIMIT else ():
        if (best + sizes).max(initial=0) <= enough:
            break
        offsets = _greedy(sizes, firsts, lasts, np.lexsort(keys))
        best = min(best, offsets, key=lambda candidate: (candidate + sizes).max())
    return best


def widest_gap(starts: np.ndarray, sizes: np.ndarray, end: int) -> tuple[int, int]:
    """The start and the size of the widest range below `end` between buffers that are all live."""
    order = starts.argsort()
    floors = np.append(0, (starts + sizes)[order])
    gaps = np.append(starts[order], end) - floors
    return int(floors[gaps.argmax()]), int(gaps.max())


def _greedy(
    sizes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Each in turn takes the lowest gap between those already placed that live when it does."""
    sizes, firsts, lasts = sizes[order], firsts[order], lasts[order]
    offsets = np.zeros_like(sizes)
    floors = np.zeros(len(sizes) + 1, np.int64)  # floors[j] is the highest end of j rivals
    for i in range(1, len(sizes)):
        (rivals,) = ((firsts[:i] <= lasts[i]) & (lasts[:i] >= firsts[i])).nonzero()
        rivals = rivals[offsets[rivals].argsort()]
        starts, count = offsets[rivals], len(rivals)
        np.maximum.accumulate(starts + sizes[rivals], out=floors[1 : count + 1])
        (gaps,) = (starts - floors[:count] >= sizes[i]).nonzero()
        offsets[i] = floors[gaps[0] if len(gaps) else count]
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
