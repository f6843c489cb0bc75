"""The two rules of a pass: one caller at a time, and no reset inside it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, NoReturn, Self

from arena import Arena
from arena.diagnostics.recording import spanning
from graph.core.saver import SavedTensors
from graph.core.transaction import already_running
from graph.engines import _kernels
from graph.engines.errors import GraphError

_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard(_kernels.Guard):
    """`run(function, *args)` runs a pass. If it fails, nothing stays pinned or half written."""

    def __new__(cls, saved: SavedTensors) -> Self:
        return super().__new__(cls, saved.arena, without_resets(saved.arena), saved.sets)

    def __init__(self, saved: SavedTensors) -> None:
        self._saved = saved
        _guards.add(self)

    # The C `run` calls these.

    def _run_recorded(self, function: Callable[..., Any], *args: Any) -> Any:
        with spanning(self._saved.arena.recordings, function.__name__.lstrip("_")):
            return self.without_resets(function, *args)

    def _release(self) -> None:
        self._saved.release()
        self._saved.roll_back()

    def _refuse(self) -> NoReturn:
        raise already_running()


def without_resets(arena: Arena) -> Callable[..., Any]:
    """It calls a function with some arguments, and refuses any reset meanwhile."""
    return arena.no_reset(_reset_inside).call


def _reset_inside() -> GraphError:
    return GraphError(
        "the arena cannot be reset inside a pass, whose kernels are using its blocks: reset "
        "between passes, and give each thread that resets an arena of its own"
    )


def _after_fork() -> None:
    """Other threads do not exist in a forked child, and so would never leave."""
    for guard in _guards:
        if guard.caller != get_ident():
            guard.caller = 0


os.register_at_fork(after_in_child=_after_fork)
