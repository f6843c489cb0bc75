"""The opt-in to flush-to-zero, a mode that the library otherwise never touches."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import contextmanager

from graph.engines import _kernels
from graph.engines.errors import GraphError


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Inside, this thread reads and writes subnormal floats as zero, and so do the pool's threads
    while they work for it. It is the CPU's mode: it covers NumPy too, and no GPU kernel."""
    if not _kernels.FLUSH_BITS:
        raise GraphError(f"flush_denormals needs x86-64 or aarch64, not {platform.machine()}")
    before = _kernels.swap_flush_bits(_kernels.FLUSH_BITS)
    try:
        yield
    finally:
        _kernels.swap_flush_bits(before)
