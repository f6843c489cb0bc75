"""Which engines have run. Nothing depends on this but reports."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

latest: dict[str, Any] = {}
"""The provenance of the last pass or compiled call, in any thread. A warm step skips `record` if
this is still its own dict. So while anyone observes, it is a copy, which is no step's dict."""

_observers: ContextVar[tuple[list[Any], ...]] = ContextVar("_observers", default=())


def record(engine: Any, provenance: dict[str, Any]) -> None:
    global latest
    observers = _observers.get()
    latest = dict(provenance) if observers else provenance
    for engines in observers:
        engines.append(engine)


@contextmanager
def observing() -> Iterator[list[Any]]:
    """A list that collects the engine of each forward and compiled call made inside the `with`."""
    global latest
    latest = dict(latest)
    engines: list[Any] = []
    token = _observers.set((*_observers.get(), engines))
    try:
        yield engines
    finally:
        _observers.reset(token)
