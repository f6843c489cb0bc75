"""Memory against time: what the page and the Chrome trace are both made from."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from arena.diagnostics.sites import Note, Origin
from arena.diagnostics.usage import module_and_role


class BlockState(IntEnum):
    LIVE = 0
    PINNED = 1
    DEFERRED = 2
    RETAINED = 3


class Ending(IntEnum):
    CHANGED = 0
    FREED = 1
    KILLED = 2
    RELEASED = 3
    OUTLASTED = 4


class Rectangle(NamedTuple):
    """A block from tick `start` up to tick `stop`, during which nothing about it changes."""

    block: int
    start: int
    stop: int
    offset: int
    nbytes: int
    state: int
    name: int
    pinner: int
    pins: int
    ending: int
    adopted: bool = False


class Span(NamedTuple):
    """A named stretch, such as a forward pass: in nanoseconds, or else in ticks."""

    name: str
    start: int
    stop: int
    thread: int = 0
    """An index into `History.threads`."""


class Refusal(NamedTuple):
    """A request that did not fit, and the room that there was."""

    tick: int
    nbytes: int
    free_bytes: int
    largest_hole: int


class Traits(NamedTuple):
    """What a rectangle can be grouped by."""

    state: int
    origin: Origin
    module: str | None
    role: str | None
    pinned_by: str | None
    pinned_at: str | None


class Track(NamedTuple):
    """Spans of one thread that nest properly, each with its depth, in the order that they start."""

    title: str
    spans: list[tuple[Span, int]]


@dataclass
class History:
    """A tick is a moment at which something changed. A block's rectangles are in order of time."""

    title: str
    ticks: int
    rectangles: list[Rectangle]
    names: dict[int, Origin]
    """What each `name` and `pinner` stands for."""
    states: tuple[str, ...] = ("live", "pinned", "deferred", "retained")
    times: list[int] | None = None
    """Nanoseconds from the start, for each tick and for the end."""
    tick_names: list[str] | None = None
    spans: list[Span] = field(default_factory=list)
    threads: list[str] = field(default_factory=lambda: ["main"])
    resets: list[int] = field(default_factory=list)
    floors: list[tuple[int, int]] = field(default_factory=list)
    """(tick, floor), wherever it may have changed."""
    refusals: list[Refusal] = field(default_factory=list)
    capacity: int | None = None
    notes: dict[int, Note] = field(default_factory=dict)
    """By block."""
    tracked: bool = False
    """Whether a model was tracked. Only then does a block with no note have a role."""
    facts: dict[str, str] = field(default_factory=dict)
    warning: str | None = None
    closing_report: str | None = None
    links: list[tuple[str, str]] = field(default_factory=list)
    """(title, file name) for each page that lies beside this one."""
    coverage: list[str] = field(default_factory=list)
    """Sentences on what the recording covers, and what it cannot see."""

    def traits(self) -> tuple[list[Traits], list[int]]:
        """The distinct traits, and for each rectangle the index of its own."""
        distinct: list[Traits] = []
        indices: list[int] = []
        known: dict[tuple[object, ...], int] = {}
        for it in self.rectangles:
            note = self.notes.get(it.block)
            key = it.state, it.name, it.pinner if it.pins else None, note
            if key not in known:
                known[key] = len(distinct)
                distinct.append(self._traits(it, note or Note()))
            indices.append(known[key])
        return distinct, indices

    def _traits(self, it: Rectangle, note: Note) -> Traits:
        origin, pinner = self.names[it.name], self.names[it.pinner] if it.pins else None
        module, role = module_and_role(note, origin, pinner, self.tracked)
        if pinner is None:
            return Traits(it.state, origin, module, role, None, None)
        pinned_by = pinner.label
        if note.node:
            pinned_by = f"{note.node} in {module}" if module else note.node
        return Traits(it.state, origin, module, role, pinned_by, pinner.site)

    def tracks(self) -> list[Track]:
        """A track for each thread. Spans of one thread that overlap without nesting, as those of
        asyncio tasks do, go to further tracks, because trace viewers drop them otherwise."""
        lanes: list[list[tuple[Track, list[int]]]] = [[] for _ in self.threads]
        for span in sorted(self.spans, key=lambda it: (it.start, -it.stop)):
            own = lanes[span.thread]
            lane = next((lane for lane in own if _nests(span, lane[1])), None)
            if lane is None:
                title = self.threads[span.thread] + (f" ({len(own) + 1})" if own else "")
                own.append(lane := (Track(title, []), []))
            track, open_stops = lane
            track.spans.append((span, len(open_stops)))
            open_stops.append(span.stop)
        return [track for own in lanes for track, _ in own]


def _nests(span: Span, open_stops: list[int]) -> bool:
    """Drops the spans that have ended, and says whether `span` fits inside those that are left."""
    while open_stops and open_stops[-1] <= span.start:
        open_stops.pop()
    return not open_stops or span.stop <= open_stops[-1]
