"""Which engines have run. Nothing depends on this but reports."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

latest: dict[str, Any] = {}
"""The provenance of the last pass or compiled call, in any thread."""

observers: ContextVar[tuple[list[Any], ...]] = ContextVar("observers", default=())


@contextmanager
def observing() -> Iterator[list[Any]]:
    """A list that collects the engine of each forward and compiled call made inside the `with`."""
    engines: list[Any] = []
    token = observers.set((*observers.get(), engines))
    try:
        yield engines
    finally:
        observers.reset(token)
