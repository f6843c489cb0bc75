"""Memory against time, as the page and the Chrome trace show it."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote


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


class Span(NamedTuple):
    """A named stretch, such as a forward pass: in nanoseconds, or else in ticks."""

    name: str
    start: int
    stop: int


@dataclass
class Timeline:
    """A tick is a moment at which something changed. Rectangles are in the order that they end."""

    title: str
    ticks: int
    rectangles: list[Rectangle]
    names: dict[int, Any]
    """The (label, site) behind each `name` and `pinner`."""
    states: tuple[str, ...] = ("live", "pinned", "deferred", "retained")
    times: list[int] | None = None
    """Nanoseconds from the start, for each tick and for the end."""
    tick_names: list[str] | None = None
    spans: list[Span] = field(default_factory=list)
    resets: list[int] = field(default_factory=list)
    floors: list[tuple[int, int]] = field(default_factory=list)
    """(tick, floor), wherever it may have changed."""
    refusals: list[tuple[int, int]] = field(default_factory=list)
    """(tick, bytes) for each request that did not fit."""
    facts: dict[str, str] = field(default_factory=dict)
    warning: str | None = None
    closing_report: str | None = None
    links: list[tuple[str, str]] = field(default_factory=list)
    """(title, file name) for each page that lies beside this one."""
    coverage: list[str] = field(default_factory=list)
    """Sentences on what the recording covers, and what it cannot see."""

    def save(self, path: str | os.PathLike[str]) -> None:
        write = self.page if format_of(path) == "html" else self.chrome_trace
        Path(path).write_text(write(), encoding="ascii")

    def page(self) -> str:
        """One HTML file that needs nothing else."""
        columns = zip(*self.rectangles) if self.rectangles else [()] * len(Rectangle._fields)
        data = {**vars(self), "rectangles": dict(zip(Rectangle._fields, columns))}
        data["links"] = [(title, quote(os.fsencode(name), safe="")) for title, name in self.links]
        folder = resources.files(__package__) / "page"
        style, *scripts = (
            (folder / name).read_text(encoding="ascii")
            for name in ("page.css", "model.js", "draw.js", "page.js")
        )
        page = (folder / "page.html").read_text(encoding="ascii")
        page = page.replace("/*STYLE*/", style).replace("/*SCRIPT*/", "\n".join(scripts))
        # The user's text goes in last, and with no "<" it cannot end its element.
        return page.replace("/*DATA*/", _compact(data).replace("<", "\\u003c"))

    def chrome_trace(self) -> str:
        """Trace events, which Perfetto and chrome://tracing open."""
        events = [*self._lifetimes(), *self._counters(), *self._marks()]
        events.sort(key=lambda event: event["ts"])
        title = self._event("M", "process_name", 0, args={"name": self.title})
        told = {"warning": self.warning, "coverage": " ".join(self.coverage)}
        about = self.facts | {name: text for name, text in told.items() if text}
        return _compact({"traceEvents": [title, *events], "otherData": about})

    def _event(self, phase: str, name: str, tick: int, **more: Any) -> dict[str, Any]:
        microseconds = self.times[tick] / 1000 if self.times else tick
        return {"ph": phase, "name": name, "ts": microseconds, "pid": 1, "tid": 1, **more}

    def _lifetimes(self) -> Iterator[dict[str, Any]]:
        """One async slice for each block, and an instant on it at each change of its state."""
        begun = set()
        for it in self.rectangles:
            (label, site, *_), state = self.names[it.name], self.states[it.state]
            name = label or site or "unlabelled"
            track: dict[str, Any] = {"cat": "block", "id": hex(it.block)}
            if it.state == BlockState.RETAINED:
                track["cat"] = name = state
            args = {"offset": it.offset, "nbytes": it.nbytes, "state": state, "site": site}
            if it.pins:
                args |= {"pins": it.pins, "pinned_by": self.names[it.pinner][0]}
            if it.block in begun:
                yield self._event("n", state, it.start, **track, args=args)
            else:
                yield self._event("b", name, it.start, **track, args=args)
                begun.add(it.block)
            if it.ending != Ending.CHANGED:
                ending = {"ending": Ending(it.ending).name.lower()}
                yield self._event("e", name, it.stop, **track, args=ending)
                begun.remove(it.block)

    def _counters(self) -> Iterator[dict[str, Any]]:
        """As in `Arena.stats`, deferred bytes are also pinned, and pinned bytes are also live."""
        changes: list[dict[int, int]] = [{0: 0} for _ in self.states]
        for it in self.rectangles:
            for state in [it.state] if it.state == BlockState.RETAINED else range(it.state + 1):
                change = changes[state]
                change[it.start] = change.get(it.start, 0) + it.nbytes
                if it.ending != Ending.OUTLASTED:
                    change[it.stop] = change.get(it.stop, 0) - it.nbytes
        for name, change in zip(self.states, changes):
            total = 0
            for tick in sorted(change):
                total += change[tick]
                if change[tick] or tick == 0:
                    yield self._event("C", name, tick, args={"bytes": total})
        for tick, floor in self.floors:
            yield self._event("C", "floor", tick, args={"bytes": floor})

    def _marks(self) -> Iterator[dict[str, Any]]:
        unit = 1000 if self.times else 1
        for name, start, stop in self.spans:
            yield self._event("X", name, 0, ts=start / unit, dur=(stop - start) / unit)
        for tick in self.resets:
            yield self._event("i", "reset", tick, s="p")
        for tick, nbytes in self.refusals:
            yield self._event("i", "refused", tick, s="p", args={"nbytes": nbytes})


def format_of(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in (".html", ".htm", ".json"):
        raise ValueError(
            f"cannot tell what to write to {os.fspath(path)!r}: "
            "end the name in .html for a page, or in .json for a Chrome trace"
        )
    return "json" if suffix == ".json" else "html"


def _compact(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))
