"""The setting behind `Arena.decay`: how long dead pages wait before they go back to the system."""

import math
from numbers import Real

from arena._ffi import lib
from arena._shim import Heap
from arena.state import core_of


def get_decay(heap: Heap) -> float | None:
    seconds: float = lib.pa_get_decay(core_of(heap))
    return None if math.isinf(seconds) else seconds


def set_decay(heap: Heap, seconds: float | None) -> None:
    wanted = f"Arena: decay is a number of seconds, 0 or more, or None for never; not {seconds!r}"
    # False would mean 0 seconds, which is the opposite of what it seems to say.
    if isinstance(seconds, bool) or not isinstance(seconds, Real | None):
        raise TypeError(wanted)
    if lib.pa_set_decay(core_of(heap), math.inf if seconds is None else seconds) != lib.PA_OK:
        raise ValueError(wanted)
