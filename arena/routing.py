"""What `Arena.use` and `Arena.install` do: make a library allocate in an arena."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from arena._ffi import lib
from arena.adapters import scopes
from arena.exhaustion import explaining


@contextmanager
def use(arena: Any, library: str | None) -> Iterator[Any]:
    restore = arena._device.route(arena, _checked(arena, library))
    try:
        with explaining(arena):
            yield arena
    finally:
        restore()


def install(arena: Any, library: str | None) -> None:
    library = _checked(arena, library)
    arena._device.route(arena, library)
    scopes.make_permanent(library)


def _checked(arena: Any, library: str | None) -> str:
    if lib.pa_is_closed(arena._core):
        raise RuntimeError("use: the arena is closed")
    device = arena._device
    if not device.libraries:
        raise ValueError(f"use: no library allocates on a {device.name} device")
    if library is not None and library not in device.libraries:
        place = "a host" if device.host_visible else "a device"
        names = " or ".join(map(repr, device.libraries))
        raise ValueError(f"use: {place} arena serves {names}, not {library!r}")
    return library or device.libraries[0]
