"""Points the allocators of NumPy, CuPy and PyTorch at an arena."""

from collections.abc import Callable

import numpy as np

from arena._shim import Heap, set_numpy_handler
from arena.adapters import cupy, torch
from arena.errors import ArenaExhausted


def route(heap: Heap, slab: cupy.DeviceSlab | None, library: str | None) -> Callable[[], object]:
    """Makes `library` allocate in `heap`, in this thread. Returns a function that undoes that."""
    served = ("cupy",) if slab else ("numpy", "torch")
    if library is not None and library not in served:
        place, names = "a device" if slab else "a host", " or ".join(map(repr, served))
        raise ValueError(f"use: {place} arena serves {names}, not {library!r}")
    if slab:
        return cupy.route(heap, slab)
    if library == "torch":
        return torch.route(heap)
    # Each ufunc reads NumPy's error state, a context variable. Once the handler is in the context,
    # an unset one is searched for at every call, and a set one is cached. This changes no setting.
    np.seterr()
    previous = set_numpy_handler(heap._numpy_handler())
    return lambda: set_numpy_handler(previous)


def is_out_of_memory(error: Exception) -> bool:
    """Whether `error` is a library's own way to say that its allocator refused."""
    if isinstance(error, ArenaExhausted):
        return False
    return isinstance(error, MemoryError) or torch.is_out_of_memory(error)


def owner_of(x: object) -> object:
    """What keeps the memory of `x` alive, for an `x` that is not a NumPy array.

    That is another object, or the address at which a library's allocation starts, or None.
    """
    if isinstance(x, memoryview):
        return x.obj
    if cupy.is_array(x):
        return cupy.block_of(x)
    if torch.is_tensor(x):
        return torch.storage_address(x)
    if type(x).__module__.partition(".")[0] == "numpy":
        # Records, flat iterators, and the object behind as_strided and sliding_window_view.
        return getattr(x, "base", None)
    return None
