"""What `Arena.use` and `Arena.install` do: make a library allocate in an arena.

The choice is a context variable. So an asyncio task that is made inside the `with` keeps the arena,
and a new thread does not have it. Blocks of `use` nest, and may end in any order. The library's
arrays may be freed from any thread, and outlive the `with` and the Arena object.

Past the capacity the library raises its own error, so an `except` inside the `with` works as it did
before. On its way out, that error becomes an ArenaExhausted, which can be pickled.

For PyTorch, the first use compiles an allocator with `$CXX` or `c++`, and caches it under
`$XDG_CACHE_HOME/pinarena`. It serves the tensors of the calling thread, in backward too, but not
the scratch of PyTorch's worker threads or of MKL, nor the shared memory of a DataLoader's batches.
A forked worker has its own copy of the arena, with its own cap.

CuPy's allocator belongs to a thread, so a function under `asyncio.to_thread` needs its own `use`.
The arena's GPU, and the stream that was current when it was made, must be current.
"""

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
