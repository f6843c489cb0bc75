"""Keeps Python's cycle collector from scanning a plan again and again while it is being made.

Planning makes many objects that last, and little cyclic garbage. With the usual threshold the
collector scans each of them several times, and in a large plan it also scans the whole heap.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# New objects between two collections. It is finite, so that garbage cannot pile up without bound,
# and no round number, so that it is not mistaken for a user's own.
RAISED_THRESHOLD = 200_003
_usual = [0]


def collecting_rarely(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Raises the collector's first threshold during each call. It never enables or disables the
    collector, and a threshold that the user sets meanwhile stays. Of calls that overlap, in one
    thread or several, the one that raised it puts it back, so there is no lock and no count."""

    @wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        usual = gc.get_threshold()[0]
        if not 0 < usual < RAISED_THRESHOLD:
            return function(*args, **kwargs)
        try:
            _usual[0] = usual
            gc.set_threshold(RAISED_THRESHOLD)
            return function(*args, **kwargs)
        finally:
            try:
                if (now := gc.get_threshold()[0]) != RAISED_THRESHOLD:
                    usual = now
            finally:  # Python looks for a Ctrl-C after a call into C, so none can skip this one
                gc.set_threshold(usual)

    return wrapper


def _after_fork() -> None:
    """The thread that raised the threshold may not exist in a forked child."""
    if gc.get_threshold()[0] == RAISED_THRESHOLD:
        gc.set_threshold(_usual[0])


os.register_at_fork(after_in_child=_after_fork)
