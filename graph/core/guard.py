"""The two rules of a pass: one caller at a time, and no reset inside it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

from arena.diagnostics.recording import spanning
from graph.core.saver import SavedTensors
from graph.engines.errors import GraphError

_Result = TypeVar("_Result")
_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard:
    def __init__(self, saved: SavedTensors) -> None:
        self._saved = saved
        # A dict and not a lock, because a caller can remove its entry whether or not a Ctrl-C
        # came before it was added.
        self._callers: dict[object, int] = {}
        self._no_reset = saved.arena.no_reset(_reset_inside)
        _guards.add(self)

    def run(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Runs a pass. If it fails, nothing stays pinned. Recordings mark it by its name."""
        ticket, callers, saved = object(), self._callers, self._saved
        try:
            callers[ticket] = get_ident()
            if len(callers) > 1:
                raise busy()
            try:
                if saved.arena.recordings:
                    with spanning(saved.arena.recordings, function.__name__.lstrip("_")):
                        return self._no_reset.call(function, *args)
                return self._no_reset.call(function, *args)
            except BaseException:
                saved.sets.clear()  # first, before any Python call that a signal could break into
                saved.release()
                raise
        finally:
            callers.pop(ticket, None)

    def forget_other_threads(self) -> None:
        for ticket, thread in list(self._callers.items()):
            if thread != get_ident():
                del self._callers[ticket]


def _reset_inside() -> GraphError:
    return GraphError(
        "the arena cannot be reset inside a pass, whose kernels are using its blocks: reset "
        "between passes, and give each thread that resets an arena of its own"
    )


def busy() -> GraphError:
    return GraphError(
        "this graph or step is already running: it has one caller at a time, "
        "so give each thread its own (they can share parameters)"
    )


def _after_fork() -> None:
    """Other threads do not exist in a forked child, and so would never leave."""
    for guard in _guards:
        guard.forget_other_threads()


os.register_at_fork(after_in_child=_after_fork)
