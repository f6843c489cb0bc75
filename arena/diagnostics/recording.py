"""What `Arena.record` returns: the core's event log, and the timeline that it makes."""

import operator
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, Self, cast

import numpy as np

from arena import state
from arena._ffi import ffi, lib
from arena._shim import Heap
from arena.diagnostics import sites
from arena.diagnostics.report import Report
from arena.diagnostics.tables import counted
from arena.diagnostics.timeline import BlockState, Ending, Rectangle, Span, Timeline
from arena.sizes import format_size

MAX_EVENTS = 1_000_000

_EVENT = np.dtype([("time", "u8"), ("block", state.BLOCK_INFO), ("kind", "u4")], align=True)


class Recorded(Protocol):
    """What a recording needs of its arena, beside its being a Heap."""

    device: str
    recordings: tuple["Recording", ...]
    _core: Any

    def report(self) -> Report: ...

    def _warn(self, message: str) -> None: ...


class Recording:
    """Logs all that happens to an arena's blocks, in every thread, for the length of a `with`.

    Once `max_events` are logged, later ones are only counted, in `dropped`.
    """

    def __init__(self, arena: Recorded, max_events: int) -> None:
        if operator.index(max_events) < 1:
            raise ValueError(f"record: max_events must be at least 1, not {max_events}")
        self._arena = arena
        self._log = ffi.new("pa_log *")
        try:
            self._buffer = ffi.new("pa_event[]", max_events)
        except (MemoryError, OverflowError):
            raise MemoryError(f"record: no memory for max_events={max_events}") from None
        self._log.events, self._log.room = self._buffer, max_events
        self._spans: list[Span] = []
        self._dropped_spans = 0
        self._started = False
        self._stop = 0
        self._closing: Report | None = None

    def __enter__(self) -> Self:
        if self._started:
            raise RuntimeError("record: a recording runs once; call record() for another")
        self._started = True
        lib.pa_start_log(self._arena._core, self._log)
        self._arena.recordings += (self,)
        return self

    def __exit__(self, *exc_info: object) -> None:
        lib.pa_stop_log(self._arena._core, self._log)
        self._stop = time.monotonic_ns()
        self._arena.recordings = tuple(it for it in self._arena.recordings if it is not self)
        self._closing = self._arena.report()

    def __del__(self) -> None:
        # The core may outlive the Arena object, and must not write to a buffer that has gone.
        if hasattr(self, "_log"):
            lib.pa_stop_log(self._arena._core, self._log)

    def __repr__(self) -> str:
        return f"<Recording: {counted(self.events, 'event')}, {self.dropped:,} dropped>"

    @property
    def events(self) -> int:
        return self._log.count

    @property
    def dropped(self) -> int:
        """Events and spans that came after the buffer was full."""
        return self._log.dropped + self._dropped_spans

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Marks the length of a `with` by name, above the picture."""
        start, wanted = time.monotonic_ns(), not self._log.dropped
        try:
            yield
        finally:
            if wanted and len(self._spans) < self._log.room:
                self._spans.append(Span(str(name), start, time.monotonic_ns()))
            else:
                self._dropped_spans += 1

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a page if `path` ends in .html, or Chrome trace events if it ends in .json."""
        timeline = self.timeline()
        timeline.save(path)
        if timeline.warning:
            self._arena._warn(f"record: {timeline.warning}")

    def timeline(self) -> Timeline:
        if self._closing is None:
            raise RuntimeError("record: save a recording after its `with` has ended")
        events = np.frombuffer(ffi.buffer(self._buffer), _EVENT, self.events)
        built = _RectangleBuilder(self._log.start, events)
        last = built.times[-1] + 1
        end = last if self._log.dropped else max(last, self._stop - self._log.start)
        shifted = [
            Span(name, max(start - self._log.start, 0), min(stop - self._log.start, end))
            for name, start, stop in self._spans
        ]
        rectangles = built.rectangles
        numbers = {it.name for it in rectangles} | {it.pinner for it in rectangles}
        stats = self._closing.stats
        return Timeline(
            title=f"Arena on {self._arena.device}",
            ticks=len(built.times),
            rectangles=rectangles,
            names={number: sites.named(cast(Heap, self._arena), number) for number in numbers},
            times=[*built.times, end],
            spans=[span for span in shifted if span.start <= span.stop],
            resets=built.resets,
            floors=list(dict(built.floors).items()),
            refusals=built.refusals,
            facts={"resets": f"{len(built.resets):,}", "capacity": format_size(stats.capacity)},
            warning=self._warning(),
            closing_report=str(self._closing),
        )

    def _warning(self) -> str | None:
        if not self.dropped:
            return None
        return (
            f"The buffer was full, and the last {self.dropped:,} events were dropped. "
            f"Record less, or raise max_events from {self._log.room:,}."
        )


@contextmanager
def spanning(recordings: Sequence[Recording], name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for recording in recordings:
            stack.enter_context(recording.span(name))
        yield


class _RectangleBuilder:
    """Turns events into rectangles. Events with the same time make one tick."""

    def __init__(self, start: int, events: np.ndarray) -> None:
        self.times = [0]
        self.rectangles: list[Rectangle] = []
        self.resets: list[int] = []
        self.floors = [(0, 0)]
        self.refusals: list[tuple[int, int]] = []
        self._tick = 0
        # By block: (start, offset, nbytes, state, name, pinner, pins) of its open rectangle.
        self._live: dict[int, tuple[int, ...]] = {}
        self._retained: dict[int, tuple[int, ...]] = {}
        self._killed: dict[int, tuple[int, ...]] = {}

        fields = ("id", "offset", "nbytes", "label", "pin_label", "pins", "flags")
        blocks = zip(*(events["block"][field].tolist() for field in fields))
        for when, kind, block in zip(events["time"].tolist(), events["kind"].tolist(), blocks):
            if when - start != self.times[-1]:
                self.times.append(when - start)
                self._tick += 1
            self._apply(kind, block)
        self._tick += 1
        self._close_all(self._live, Ending.OUTLASTED)
        self._close_all(self._retained, Ending.OUTLASTED)

    def _apply(self, kind: int, block: tuple[int, ...]) -> None:
        number, offset, nbytes, label, pinner, pins, flags = block
        if kind == lib.PA_EVENT_RESET:
            self._reset(offset, retain=bool(flags))
        elif kind == lib.PA_EVENT_FLOOR:
            self.floors.append((self._tick, offset))
        elif kind == lib.PA_EVENT_REFUSAL:
            self.refusals.append((self._tick, nbytes))
        elif flags & lib.PA_RETAINED:  # dead before the log began, so it has no id
            number = (1 << 48) + len(self._retained)
            self._retained[number] = (0, offset, nbytes, BlockState.RETAINED, label, 0, 0)
        elif kind == lib.PA_EVENT_BLOCK:
            if number in self._live:
                self._close(number, self._live[number], Ending.CHANGED)
            held = BlockState.DEFERRED if flags & lib.PA_DEFERRED else BlockState.PINNED
            now = held if pins else BlockState.LIVE
            self._live[number] = (self._tick, offset, nbytes, now, label, pinner, pins)
        elif kind == lib.PA_EVENT_FREE:
            self._close(number, self._live.pop(number), Ending.FREED)
        else:
            self._killed[number] = self._live.pop(number)
            self._close(number, self._killed[number], Ending.KILLED)

    def _reset(self, floor: int, retain: bool) -> None:
        self.resets.append(self._tick)
        self.floors.append((self._tick, floor))
        self._close_all(self._retained, Ending.RELEASED)
        for number, (_, offset, nbytes, _, label, _, _) in self._killed.items():
            if retain or offset < floor:
                self._retained[number] = (
                    self._tick,
                    offset,
                    nbytes,
                    BlockState.RETAINED,
                    label,
                    0,
                    0,
                )
        self._killed.clear()

    def _close(self, number: int, opened: tuple[int, ...], ending: Ending) -> None:
        self.rectangles.append(
            Rectangle._make((number, opened[0], self._tick, *opened[1:], ending))
        )

    def _close_all(self, opened: dict[int, tuple[int, ...]], ending: Ending) -> None:
        for number, rectangle in opened.items():
            self._close(number, rectangle, ending)
        opened.clear()
