"""Records what NumPy asks of its allocator, through a memory handler made with ctypes."""

import ctypes
from array import array
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char, c_char_p, c_size_t, c_uint8, c_void_p

from arena._shim import set_numpy_handler

Malloc = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
Calloc = CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t)
Realloc = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)
Free = CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)

_CAPSULE_NAME = b"mem_handler"


class Handler(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 127),
        ("version", c_uint8),
        ("context", c_void_p),
        ("malloc", Malloc),
        ("calloc", Calloc),
        ("realloc", Realloc),
        ("free", Free),
    )


def record(work: Callable[[], object]) -> array:
    """Pairs of (slot, bytes) to allocate and (slot, -1) to free. `work` must keep no array."""
    events = array("q")
    live: dict[int, tuple[int, ctypes.Array]] = {}
    free_slots: list[int] = []

    def malloc(_: object, nbytes: int) -> int:
        buffer = ctypes.create_string_buffer(nbytes)
        slot = free_slots.pop() if free_slots else len(live)
        live[ctypes.addressof(buffer)] = slot, buffer
        events.extend((slot, nbytes))
        return ctypes.addressof(buffer)

    def free(_: object, address: int | None, _nbytes: int) -> None:
        if address:
            free_slots.append(live.pop(address)[0])
            events.extend((free_slots[-1], -1))

    def realloc(_: object, address: int, nbytes: int) -> int:
        moved = malloc(None, nbytes)
        ctypes.memmove(moved, address, min(nbytes, len(live[address][1])))
        free(None, address, 0)
        return moved

    calloc = Calloc(lambda _, count, size: malloc(None, count * size))
    handler = Handler(b"recorder", 1, None, Malloc(malloc), calloc, Realloc(realloc), Free(free))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    previous = set_numpy_handler(new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None))
    try:
        work()
    finally:
        set_numpy_handler(previous)
    if live:
        raise RuntimeError(f"{len(live)} arrays outlived the recording")
    return events
