"""Has the CPU kernels run on the OpenMP threads of another library."""

from __future__ import annotations

import ctypes
from functools import cache

from graph.engines import _kernels

_FUNCTIONS = "GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads"


@cache  # which also keeps the table alive
def share_threads_with(library: str) -> object:
    """`library` is the path of a loaded shared library. If it has no OpenMP nothing changes."""
    loaded = ctypes.CDLL(library)
    if not all(hasattr(loaded, name) for name in _FUNCTIONS):
        return None
    addresses = [ctypes.cast(loaded[name], ctypes.c_void_p) for name in _FUNCTIONS]
    table = (ctypes.c_void_p * len(addresses))(*addresses)
    _kernels.use_openmp(ctypes.addressof(table))
    return table
