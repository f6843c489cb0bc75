"""Version counters, by which a plan's owner learns in one comparison that nothing has changed."""

from __future__ import annotations

import weakref
from collections.abc import Iterable


class Watched:
    """Something that plans make assumptions about."""

    __slots__ = ("_watchers",)

    def __init__(self) -> None:
        self._watchers: set[weakref.ref[Watcher]] = set()

    def changed(self) -> None:
        # A collection may drop a watcher at any allocation, which on 3.11 includes `tuple(set)`.
        for reference in self._watchers.copy():
            if (watcher := reference()) is not None:
                watcher.version += 1


class Watcher:
    """`version` rises whenever one of the things that it watches changes, and at no other time."""

    def __init__(self, things: Iterable[Watched]) -> None:
        self.version = 0
        for thing in things:
            thing._watchers.add(weakref.ref(self, thing._watchers.discard))
