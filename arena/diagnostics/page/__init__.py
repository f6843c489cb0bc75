"""Writes a history as one HTML file, from the template, style and scripts in this folder."""

import json
import os
from collections.abc import Sequence
from importlib import resources
from typing import Any
from urllib.parse import quote

from arena.diagnostics.history import History
from arena.diagnostics.sites import Frame

# They share one scope. Loading one needs only those before it.
_SCRIPTS = (
    *("format", "model", "groups", "search", "growth", "causes", "view"),
    *("blocks", "draw", "tables", "details", "answers", "input", "page"),
)
_AS_THEY_ARE = (
    *("title", "ticks", "states", "times", "tick_names", "resets", "floors", "capacity"),
    *("facts", "warning", "closing_report", "coverage"),
)
_COLUMNS = ("block", "start", "stop", "offset", "nbytes", "pins", "ending", "adopted")


def page_of(history: History) -> str:
    folder = resources.files(__name__)
    page, style, *scripts = (
        (folder / name).read_text(encoding="ascii")
        for name in ("page.html", "page.css", *(f"{script}.js" for script in _SCRIPTS))
    )
    page = page.replace("/*STYLE*/", style).replace("/*SCRIPT*/", "\n".join(scripts))
    # The user's text goes in last, and with no "<" it cannot end its element.
    data = json.dumps(_data_of(history), separators=(",", ":"))
    return page.replace("/*DATA*/", data.replace("<", "\\u003c"))


class _Table(dict[Any, int]):
    """Numbers values as they are first looked up, so that the page holds each only once."""

    def __missing__(self, value: Any) -> int:
        self[value] = len(self)
        return self[value]


def _data_of(history: History) -> dict[str, Any]:
    texts, frames = _Table({None: 0}), _Table()
    calls = _Table({None: 0})  # (caller, frame): stacks share their outer frames, as a tree

    def call_of(stack: Sequence[Frame]) -> int:
        call = 0
        for frame in reversed(stack):
            call = calls[call, frames[frame]]
        return call

    distinct, indices = history.traits()
    traits = [
        [it.state, call_of(it.origin.stack)]
        + [texts[text] for text in (it.origin.label, it.origin.site, it.module, it.role)]
        + [texts[it.pinned_by], texts[it.pinned_at]]
        for it in distinct
    ]
    columns = {name: [getattr(it, name) for it in history.rectangles] for name in _COLUMNS}
    return {name: getattr(history, name) for name in _AS_THEY_ARE} | {
        "rectangles": columns | {"traits": indices},
        "traits": traits,
        "calls": list(calls),
        "frames": [(texts[it.file], it.line, texts[it.function], it.library) for it in frames],
        "texts": list(texts),
        "tracks": [
            (track.title, [(*span[:3], depth) for span, depth in track.spans])
            for track in history.tracks()
        ],
        "refusals": [refusal._asdict() for refusal in history.refusals],
        "links": [(title, quote(os.fsencode(name), safe="")) for title, name in history.links],
    }
