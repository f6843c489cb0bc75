"""Reads the C core's state: its totals and its blocks."""

from typing import Any, NamedTuple

import numpy as np

from arena._ffi import ffi, lib
from arena._shim import Heap

POISON: int = lib.PA_POISON

#: The layout of `pa_info`, whose fields are all unsigned integers.
BLOCK_INFO = np.dtype(
    [(name, f"u{ffi.sizeof(field.type)}") for name, field in ffi.typeof("pa_info").fields],
    align=True,
)


class Stats(NamedTuple):
    """An arena's totals. Always, `offset == live_bytes + free_bytes + retained_bytes`.

    `capacity` is the cap, or the most that an arena with none could grow to. `offset` is the end of
    the highest block in use, and `free_bytes` counts only the holes below it. `deferred_bytes` are
    pinned bytes that have been freed. `high_water` is the largest `offset` so far, and the other
    two are the largest `pinned_bytes` and `live_bytes`. `epoch` counts resets, and `stale_frees`
    the frees of blocks that a reset had killed.
    """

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
