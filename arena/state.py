"""Reads the C core's state: its totals, its blocks, and why it refused a request."""

import resource
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from arena._ffi import ffi, lib
from arena._shim import Heap
from arena.errors import ArenaExhausted
from arena.sizes import format_size

POISON: int = lib.PA_POISON

_ALIGNMENT = 64
_QUOTED_HOLDERS = 5

#: The layout of `pa_info`, whose fields are all unsigned integers.
BLOCK_INFO = np.dtype(
    [(name, f"u{ffi.sizeof(field.type)}") for name, field in ffi.typeof("pa_info").fields],
    align=True,
)


class Stats(NamedTuple):
    """An arena's totals. Always, `offset == live_bytes + free_bytes + retained_bytes`."""

    capacity: int
    offset: int
    floor: int
    high_water: int
    live_bytes: int
    free_bytes: int
    retained_bytes: int
    deferred_bytes: int
    pinned_bytes: int
    pinned_high_water: int
    epoch: int
    allocs: int
    stale_frees: int
    poison_fills: int
    live_high_water: int


class Refusal(NamedTuple):
    """An arena at the moment when it refused a request."""

    request: int
    live_bytes: int
    retained_bytes: int
    free_bytes: int
    largest_hole: int


def core_of(heap: Heap) -> Any:
    """The `pa_arena *`, which is valid for as long as `heap` is."""
    return ffi.cast("pa_arena *", heap._address)


def raw_stats(heap: Heap) -> Any:
    """A `pa_stats`."""
    out = ffi.new("pa_stats *")
    lib.pa_get_stats(core_of(heap), out)
    return out


def list_blocks(heap: Heap) -> np.ndarray:
    """The live and retained blocks in address order, as records of `BLOCK_INFO`."""
    return _listed(lib.pa_list, heap)


def list_peak(heap: Heap) -> np.ndarray:
    """The blocks as they were when the most bytes were live, since the first `watch_peak`."""
    return _listed(lib.pa_list_peak, heap)


def watch_peak(heap: Heap) -> None:
    if lib.pa_watch_peak(core_of(heap)) != lib.PA_OK:
        raise MemoryError("track: the system refused the memory to remember the arena's peak")


def _listed(list_into: Any, heap: Heap) -> np.ndarray:
    """It allocates nothing through NumPy, which may be using this arena while it is full."""
    room = 256
    while True:
        out = ffi.new("pa_info[]", room)
        count = list_into(core_of(heap), out, room)
        if count <= room:
            return np.frombuffer(ffi.buffer(out), BLOCK_INFO, count)
        room = count + count // 8


def latest_refusal(heap: Heap) -> Refusal:
    out = ffi.new("pa_refusal *")
    lib.pa_get_refusal(core_of(heap), out)
    return Refusal._make(getattr(out, name) for name in Refusal._fields)


def exhausted(
    heap: Heap, refusal: Refusal, holders: list[tuple[str, int]], shortage: Callable[[], str | None]
) -> ArenaExhausted:
    """The error for a request that `heap` has refused. `holders` come largest first, and `shortage`
    is its device's."""
    error = ArenaExhausted()
    error.request, _, error.retained_bytes, error.free_bytes, error.largest_hole = refusal
    error.capacity = raw_stats(heap).capacity
    error.holders = tuple(holders[:_QUOTED_HOLDERS])
    grows = lib.pa_mapped_bytes(core_of(heap)) < error.capacity
    error.args = (_explain(error, refusal.live_bytes, grows, shortage() if grows else None),)
    return error


def cannot_reserve(capacity: int) -> MemoryError:
    """The error for an arena that the system refused. A capacity of 0 is no cap."""
    what = f"a capacity of {format_size(capacity)}" if capacity else "address space"
    return MemoryError(f"Arena: cannot reserve {what}: {_system_refusal()}")


def _system_refusal() -> str:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return "the system refused to map that much memory"
    return (
        f"the process may map only {format_size(limit)} in all (ulimit -v), "
        "and too little of that is left"
    )


def _explain(error: ArenaExhausted, live_bytes: int, grows: bool, shortage: str | None) -> str:
    def size(nbytes: int) -> str:
        """A size that rounds to the request's is given exactly, or it would seem to be enough."""
        text = format_size(nbytes)
        exact = text == format_size(error.request) and 1024 <= nbytes < 2**64
        return f"{text} ({nbytes} bytes)" if exact else text

    cap = "no cap" if grows else f"capacity {size(error.capacity)}"
    lines = [
        f"cannot allocate {size(error.request)} in an arena with {cap}: "
        f"{format_size(live_bytes)} live, {size(error.free_bytes)} free, "
        f"{format_size(error.retained_bytes)} retained, largest hole {size(error.largest_hole)}."
    ]
    if error.holders:
        lines.append("Top holders:")
        lines += [f"  {format_size(nbytes):>10}  {name}" for name, nbytes in error.holders]
    cannot_grow = f"The arena cannot grow: {shortage or _system_refusal()}."
    lines.append(cannot_grow if grows else _cause(error))
    if error.retained_bytes:
        lines.append("The next reset releases the retained bytes.")
    bound = "limit" if grows else "capacity"
    remedy = "trim the device's other arenas and pools" if shortage else f"raise the {bound}"
    lines.append(f"Use a smaller batch, hold fewer arrays, or {remedy}.")
    return "\n".join(lines)


def _cause(error: ArenaExhausted) -> str:
    request, free = error.request, error.free_bytes
    rounded = -(-max(request, 1) // _ALIGNMENT) * _ALIGNMENT
    if request > error.capacity:
        return "The request is larger than the whole capacity."
    if rounded <= free:
        return "Enough bytes are free, but not in one piece."
    if request <= free:
        return f"A block is rounded up to a multiple of {_ALIGNMENT} bytes, here to {rounded}."
    if rounded <= free + error.retained_bytes:
        return "Too few bytes are free, because dead blocks are retained."
    return f"The arena is full: it is {format_size(request - free)} short."
