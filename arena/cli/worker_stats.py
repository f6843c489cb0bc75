"""Each worker's statistics, in a mapped file that the main process reads however it ended."""

import ctypes
import mmap
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from arena._shim import Heap, publish

_SUFFIX = ".stats"


class ProcessStats(ctypes.Structure):
    """The allocators write the first two fields; see `publish` in arena_hooks.c."""

    _fields_ = (
        ("peak", ctypes.c_uint64),
        ("refused_bytes", ctypes.c_uint64),
        ("pid", ctypes.c_int),
        ("imported_torch", ctypes.c_bool),
        ("missed_torch", ctypes.c_bool),
    )


def publish_own(folder: Path | None, heap: Heap) -> ProcessStats:
    """Makes this worker's file, which the allocators keep up to date from now on."""
    stats = ProcessStats()
    if folder is not None:
        with suppress(FileNotFoundError):  # the main process has ended, so nobody would read it
            descriptor, _ = tempfile.mkstemp(_SUFFIX, dir=folder)
            with open(descriptor, "r+b", buffering=0) as file:
                file.write(stats)
                stats = ProcessStats.from_buffer(mmap.mmap(descriptor, 0))
    stats.pid = os.getpid()
    publish(heap, stats)
    return stats


def read_all(folder: Path | None) -> list[ProcessStats]:
    """The statistics of all workers, the highest peak first."""
    entries = [path.read_bytes() for path in folder.glob(f"*{_SUFFIX}")] if folder else []
    # A worker that was killed as it started has left an empty file.
    return sorted(
        map(ProcessStats.from_buffer_copy, filter(None, entries)), key=lambda it: -it.peak
    )
