"""The two rules of a pass: one caller at a time, and no reset inside it."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from arena.diagnostics.recording import spanning
from graph.core.saver import Ledger
from graph.engines.errors import GraphError

_Result = TypeVar("_Result")
_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # Dicts and not locks: a caller can enter and then, whenever a Ctrl-C falls, still tell
        # whether it did.
        self._callers: dict[object, int] = {}
        self._passes = ledger.arena._passes
        _guards.add(self)

    def run(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Runs a pass. If it fails, nothing stays pinned. Recordings mark it by its name."""
        ticket, callers, passes, ledger = object(), self._callers, self._passes, self._ledger
        try:
            callers[ticket] = threading.get_ident()
            if len(callers) > 1:
                raise busy()
            try:
                passes[ticket] = _reset_inside
                if ledger.arena.recordings:
                    with spanning(ledger.arena.recordings, function.__name__.lstrip("_")):
                        return function(*args)
                return function(*args)
            except BaseException:
                ledger.held.clear()  # first, before any Python call that a signal could break into
                ledger.release()
                raise
            finally:
                passes.pop(ticket, None)
        finally:
            callers.pop(ticket, None)

    def forget_other_threads(self) -> None:
        for ticket, thread in list(self._callers.items()):
            if thread != threading.get_ident():
                self._passes.pop(ticket, None)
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
