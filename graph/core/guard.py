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
        self._epoch = 0
        # A dict and not a lock: a caller can enter and then, whenever a Ctrl-C falls, still tell
        # whether it did.
        self.callers: dict[object, int] = {}
        _guards.add(self)

    def run(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Runs a pass. If it fails, nothing stays pinned. Recordings mark it by its name."""
        ticket, callers, ledger = object(), self.callers, self._ledger
        try:
            callers[ticket] = threading.get_ident()
            if len(callers) > 1:
                raise busy()
            self._epoch = ledger.arena.epoch
            try:
                if ledger.arena.recordings:
                    with spanning(ledger.arena.recordings, function.__name__.lstrip("_")):
                        return function(*args)
                return function(*args)
            except BaseException as error:
                ledger.held.clear()  # first, before any Python call that a signal could break into
                ledger.release()
                if isinstance(error, Exception) and not isinstance(error, _ResetInside):
                    self.check_no_reset()
                raise
        finally:
            callers.pop(ticket, None)

    def check_no_reset(self) -> None:
        if self._ledger.arena.epoch != self._epoch:
            raise _ResetInside(
                "the arena was reset inside a pass, which killed its intermediates: "
                "reset between forward and backward, or between steps"
            )


class _ResetInside(GraphError):
    pass


def busy() -> GraphError:
    return GraphError(
        "this graph or step is already running: it has one caller at a time, "
        "so give each thread its own (they can share parameters)"
    )


def _forget_other_threads() -> None:
    """They do not exist in a forked child, and so would never leave."""
    for guard in _guards:
        for ticket, thread in list(guard.callers.items()):
            if thread != threading.get_ident():
                del guard.callers[ticket]


os.register_at_fork(after_in_child=_forget_other_threads)
