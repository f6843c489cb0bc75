"""What `Arena.record` returns: the core's event log, and the timeline that it makes."""

import operator
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self, cast

from arena._ffi import ffi, lib
from arena._shim import Heap
from arena.diagnostics import sites
from arena.diagnostics.events import LogReader
from arena.diagnostics.history import Span
from arena.diagnostics.report import Report
from arena.diagnostics.tables import counted
from arena.diagnostics.timeline import Timeline
from arena.sizes import format_size

MAX_EVENTS = 1_000_000


class Recorded(Protocol):
    """What a recording needs of its arena, beside its being a Heap."""

    device: str
    recordings: tuple["Recording", ...]
    _core: Any

    def report(self) -> Report: ...

    def _warn(self, message: str) -> None: ...


@dataclass
class _Mark:
    """A span by the monotonic clock. It has no `stop` while it is open."""

    name: str
    thread: threading.Thread
    start: int
    stop: int | None = None


class Recording:
    """Logs all that happens to an arena's blocks, in every thread, for the length of a `with`.

    Once `max_events` are logged, later ones are only counted, in `dropped`. An event takes 64
    bytes. A block makes two, one at each end of its life, and so does a pin.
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
        self.notes: dict[int, sites.Note] = {}
        """What a model's tracker has learnt about blocks, by their id."""
        self.tracked = False
        self._marks: list[_Mark] = []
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
        try:
            self._closing = self._arena.report()  # a tracker gives its last notes during this
        finally:
            self._arena.recordings = tuple(it for it in self._arena.recordings if it is not self)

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
        mark = _Mark(str(name), threading.current_thread(), time.monotonic_ns())
        if self._log.dropped or len(self._marks) >= self._log.room:
            self._dropped_spans += 1
        else:
            self._marks.append(mark)
        try:
            yield
        finally:
            mark.stop = time.monotonic_ns()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a page if `path` ends in .html, or Chrome trace events if it ends in .json."""
        timeline = self.timeline()
        timeline.save(path)
        if timeline.warning:
            self._arena._warn(f"record: {timeline.warning}")

    def timeline(self) -> Timeline:
        if self._closing is None:
            raise RuntimeError("record: save a recording after its `with` has ended")
        log = LogReader(self._log)
        last = log.times[-1] + 1
        end = last if self._log.dropped else max(last, self._stop - self._log.start)
        spans, threads = self._spans_until(end)
        numbers = {number for it in log.rectangles for number in (it.name, it.pinner)}
        capacity = self._closing.stats.capacity
        return Timeline(
            title=f"Arena on {self._arena.device}",
            ticks=len(log.times),
            rectangles=log.rectangles,
            names={number: self._origin(number) for number in numbers},
            times=[*log.times, end],
            spans=spans,
            threads=threads,
            resets=log.resets,
            floors=list(log.floors.items()),
            refusals=log.refusals,
            capacity=capacity,
            notes=dict(self.notes),
            tracked=self.tracked,
            facts={"resets": f"{len(log.resets):,}", "capacity": format_size(capacity)},
            warning=self._warning(),
            closing_report=str(self._closing),
            coverage=_unseen(self._closing),
        )

    def _origin(self, number: int) -> sites.Origin:
        """A graph's node, which owns its label, stands for the module."""
        heap = cast(Heap, self._arena)
        origin = sites.named(heap, number)
        return origin._replace(module=origin.module or sites.owner_of(heap, number))

    def _spans_until(self, end: int) -> tuple[list[Span], list[str]]:
        """The spans, cut to the recording, and the names of their threads."""
        spans, zero = [], self._log.start
        threads: dict[threading.Thread, int] = {}
        for mark in self._marks:
            start = max(mark.start - zero, 0)
            stop = end if mark.stop is None else min(mark.stop - zero, end)
            if start <= stop:
                thread = threads.setdefault(mark.thread, len(threads))
                spans.append(Span(mark.name, start, stop, thread))
        return spans, [thread.name for thread in threads]

    def _warning(self) -> str | None:
        if not self.dropped:
            return None
        return (
            f"The buffer was full, and the last {self.dropped:,} events were dropped. "
            f"Record less, or raise max_events from {self._log.room:,}."
        )


def _unseen(report: Report) -> list[str]:
    if not report.now.outside_bytes:
        return []
    return [
        f"The tracked model keeps another {format_size(report.now.outside_bytes)} outside the "
        'arena, which is left out here. Make the model under use("torch") to see it.'
    ]


@contextmanager
def spanning(recordings: Sequence[Recording], name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for recording in recordings:
            stack.enter_context(recording.span(name))
        yield
