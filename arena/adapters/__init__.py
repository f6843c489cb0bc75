"""Points the allocators of NumPy and PyTorch at an arena on the host."""

from collections.abc import Callable

import numpy as np

from arena._shim import Heap, set_numpy_handler
from arena.adapters import scopes, torch


def route(heap: Heap, library: str) -> Callable[[], object]:
    """Makes "numpy" or "torch" allocate in `heap`, in this context. The result undoes that."""
    if library == "torch":
        torch.load_allocator()
        return torch.route(heap)
    # Each ufunc reads NumPy's error state from a context variable. Python caches a variable that
    # is set, but searches the context for an unset one at every call. This sets it, unchanged.
    np.seterr()
    return scopes.enter("numpy", heap, set_numpy_handler, heap._numpy_handler())


def owner_of(x: object) -> object:
    """What keeps the memory of `x` alive, for an `x` that is not an array of any device.

    That is another object, or the address at which a library's allocation starts, or None.
    """
    if isinstance(x, memoryview):
        return x.obj
    if torch.is_tensor(x):
        return torch.storage_address(x)
    if type(x).__module__.partition(".")[0] == "numpy":
        # Records, flat iterators, and the object behind as_strided and sliding_window_view.
        return getattr(x, "base", None)
    return None
