"""Writes a history in the Trace Event Format.

Each block is an async slice, each thread has a track of spans, and resets and refusals are
instants. Counters give the floor, and the live, pinned, deferred and retained bytes.
"""

import json
from collections.abc import Iterator
from typing import Any

from arena.diagnostics.history import BlockState, Ending, History

Event = dict[str, Any]


def chrome_trace_of(history: History) -> str:
    events = [*_lifetimes(history), *_counters(history), *_marks(history), *_spans(history)]
    events.sort(key=lambda event: event["ts"])
    title = _event(history, "M", "process_name", 0, args={"name": history.title})
    told = {"warning": history.warning, "coverage": " ".join(history.coverage)}
    trace = {"traceEvents": [title, *events], "otherData": history.facts | _known(told)}
    return json.dumps(trace, separators=(",", ":"))


def _event(history: History, phase: str, name: str, tick: int, **more: Any) -> Event:
    microseconds = history.times[tick] / 1000 if history.times else tick
    return {"ph": phase, "name": name, "ts": microseconds, "pid": 1, "tid": 1, **more}


def _known(texts: dict[str, str | None]) -> dict[str, str]:
    return {name: text for name, text in texts.items() if text}


def _lifetimes(history: History) -> Iterator[Event]:
    """One async slice for each block, and an instant on it at each change of its state."""
    begun = set()
    distinct, indices = history.traits()
    for it, index in zip(history.rectangles, indices):
        traits, state = distinct[index], history.states[it.state]
        name = traits.origin.label or traits.origin.site or "unlabelled"
        track: dict[str, Any] = {"cat": "block", "id": hex(it.block)}
        if it.state == BlockState.RETAINED:
            track["cat"] = name = state
        args: dict[str, Any] = {"offset": it.offset, "nbytes": it.nbytes, "state": state}
        args |= _known({"site": traits.origin.site, "module": traits.module, "role": traits.role})
        if it.pins:
            args["pins"] = it.pins
            args |= _known({"pinned_by": traits.pinned_by, "pinned_at": traits.pinned_at})
        if it.block in begun:
            yield _event(history, "n", state, it.start, **track, args=args)
        else:
            yield _event(history, "b", name, it.start, **track, args=args)
            begun.add(it.block)
        if it.ending != Ending.CHANGED:
            ending = {"ending": Ending(it.ending).name.lower()}
            yield _event(history, "e", name, it.stop, **track, args=ending)
            begun.remove(it.block)


def _counters(history: History) -> Iterator[Event]:
    """As in `Arena.stats`, deferred bytes are also pinned, and pinned bytes are also live."""
    changes: list[dict[int, int]] = [{0: 0} for _ in history.states]
    for it in history.rectangles:
        for state in [it.state] if it.state == BlockState.RETAINED else range(it.state + 1):
            change = changes[state]
            change[it.start] = change.get(it.start, 0) + it.nbytes
            if it.ending != Ending.OUTLASTED:
                change[it.stop] = change.get(it.stop, 0) - it.nbytes
    for name, change in zip(history.states, changes):
        total = 0
        for tick in sorted(change):
            total += change[tick]
            if change[tick] or tick == 0:
                yield _event(history, "C", name, tick, args={"bytes": total})
    for tick, floor in history.floors:
        yield _event(history, "C", "floor", tick, args={"bytes": floor})


def _marks(history: History) -> Iterator[Event]:
    for tick in history.resets:
        yield _event(history, "i", "reset", tick, s="p")
    for refusal in history.refusals:
        args = refusal._asdict()
        yield _event(history, "i", "refused", args.pop("tick"), s="p", args=args)


def _spans(history: History) -> Iterator[Event]:
    unit = 1000 if history.times else 1
    for tid, track in enumerate(history.tracks(), start=1):
        yield _event(history, "M", "thread_name", 0, tid=tid, args={"name": track.title})
        for (name, start, stop, _), _ in track.spans:
            yield _event(history, "X", name, 0, tid=tid, ts=start / unit, dur=(stop - start) / unit)
