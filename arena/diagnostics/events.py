"""Turns the core's event log into rectangles, resets, floors and refusals."""

from typing import Any

import numpy as np

from arena import state
from arena._ffi import ffi, lib
from arena.diagnostics.history import BlockState, Ending, Rectangle, Refusal

_EVENT = np.dtype([("time", "u8"), ("block", state.BLOCK_INFO), ("kind", "u4")], align=True)
_FIELDS = ("id", "offset", "nbytes", "epoch", "label", "pin_label", "pins", "flags")
_UNNUMBERED = 1 << 48  # above every id, for bytes that were dead before the log began

# A rectangle that has not ended: (start, offset, nbytes, state, name, pinner, pins, adopted).
_Open = tuple[int, int, int, int, int, int, int, bool]


class LogReader:
    """Reads a `pa_log` from start to end. Events with the same time make one tick."""

    def __init__(self, log: Any) -> None:
        self.times = [0]
        self.rectangles: list[Rectangle] = []
        self.resets: list[int] = []
        self.floors = {0: 0}
        self.refusals: list[Refusal] = []
        self._tick = 0
        self._live: dict[int, _Open] = {}
        self._retained: dict[int, _Open] = {}
        self._killed: dict[int, _Open] = {}

        events = np.frombuffer(ffi.buffer(log.events, log.count * _EVENT.itemsize), _EVENT)
        blocks, start = zip(*(events["block"][field].tolist() for field in _FIELDS)), log.start
        for when, kind, block in zip(events["time"].tolist(), events["kind"].tolist(), blocks):
            if when - start != self.times[-1]:
                self.times.append(when - start)
                self._tick += 1
            self._apply(kind, block)
        self._tick += 1
        self._close_all(self._live, Ending.OUTLASTED)
        self._close_all(self._retained, Ending.OUTLASTED)

    def _apply(self, kind: int, block: tuple[int, ...]) -> None:
        number, offset, nbytes, epoch, label, pinner, pins, flags = block
        if kind == lib.PA_EVENT_RESET:
            self._reset(offset, retain=bool(flags))
        elif kind == lib.PA_EVENT_FLOOR:
            self.floors[self._tick] = offset
        elif kind == lib.PA_EVENT_REFUSAL:
            self.refusals.append(Refusal(self._tick, nbytes, free_bytes=offset, largest_hole=epoch))
        elif flags & lib.PA_RETAINED:
            self._retain(_UNNUMBERED + len(self._retained), offset, nbytes, label)
        elif kind == lib.PA_EVENT_BLOCK:
            if number in self._live:
                self._close(number, self._live[number], Ending.CHANGED)
            held = BlockState.DEFERRED if flags & lib.PA_DEFERRED else BlockState.PINNED
            now, adopted = held if pins else BlockState.LIVE, bool(flags & lib.PA_ADOPTED)
            self._live[number] = (self._tick, offset, nbytes, now, label, pinner, pins, adopted)
        elif kind == lib.PA_EVENT_FREE:
            self._close(number, self._live.pop(number), Ending.FREED)
        else:
            self._killed[number] = self._live.pop(number)
            self._close(number, self._killed[number], Ending.KILLED)

    def _reset(self, floor: int, retain: bool) -> None:
        self.resets.append(self._tick)
        self.floors[self._tick] = floor
        self._close_all(self._retained, Ending.RELEASED)
        for number, (_, offset, nbytes, _, label, *_) in self._killed.items():
            if retain or offset < floor:
                self._retain(number, offset, nbytes, label)
        self._killed.clear()

    def _retain(self, number: int, offset: int, nbytes: int, label: int) -> None:
        dead = BlockState.RETAINED
        self._retained[number] = (self._tick, offset, nbytes, dead, label, 0, 0, False)

    def _close(self, number: int, opened: _Open, ending: Ending) -> None:
        start, *unchanging, adopted = opened
        row = (number, start, self._tick, *unchanging, ending, adopted)
        self.rectangles.append(Rectangle._make(row))

    def _close_all(self, opened: dict[int, _Open], ending: Ending) -> None:
        for number, rectangle in opened.items():
            self._close(number, rectangle, ending)
        opened.clear()
