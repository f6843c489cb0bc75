"""What `Arena.use` and `Arena.install` do: point a library at an arena, and explain a refusal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from arena import adapters, state
from arena._ffi import lib
from arena.diagnostics.holders import list_holders
from arena.errors import ArenaExhausted


@contextmanager
def use(arena: Any, library: str | None) -> Iterator[Any]:
    refusals = state.raw_stats(arena).refusals
    restore = install(arena, library)
    try:
        yield arena
    except Exception as error:
        stats = state.raw_stats(arena)
        if stats.refusals > refusals and adapters.is_out_of_memory(error):
            raise exhausted(arena, stats.refused_bytes) from error
        raise
    finally:
        restore()


def install(arena: Any, library: str | None) -> Callable[[], object]:
    """Returns the undoing."""
    if lib.pa_is_closed(arena._core):
        raise RuntimeError("use: the arena is closed")
    device = arena._device
    if library is not None and library not in device.libraries:
        place = "a host" if device.host_visible else "a device"
        names = " or ".join(map(repr, device.libraries))
        raise ValueError(f"use: {place} arena serves {names}, not {library!r}")
    return device.route(arena, library or device.libraries[0])


def exhausted(arena: Any, request: int) -> ArenaExhausted:
    holders = [(holder.name, holder.nbytes) for holder in list_holders(arena).holders]
    return state.exhausted(arena, request, holders)
