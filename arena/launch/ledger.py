"""Each worker's figures, in a mapped file, where the main process finds them however it ended."""

import ctypes
import mmap
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from arena._shim import Heap, publish

_SUFFIX = ".figures"


class Figures(ctypes.Structure):
    """The allocators write the first two fields; see `publish` in arena_hooks.c."""

    _fields_ = (
        ("peak", ctypes.c_uint64),
        ("refused_bytes", ctypes.c_uint64),
        ("pid", ctypes.c_int),
        ("imported_torch", ctypes.c_bool),
        ("missed_torch", ctypes.c_bool),
    )


def open_figures(folder: Path | None, heap: Heap) -> Figures:
    """This worker's entry. The allocators write to it from now on."""
    figures = Figures()
    if folder is not None:
        with suppress(FileNotFoundError):  # the main process has ended, so nobody would read it
            descriptor, _ = tempfile.mkstemp(_SUFFIX, dir=folder)
            with open(descriptor, "r+b", buffering=0) as file:
                file.write(figures)
                figures = Figures.from_buffer(mmap.mmap(descriptor, 0))
    figures.pid = os.getpid()
    publish(heap, figures)
    return figures


def read_figures(folder: Path | None) -> list[Figures]:
    """Those of all workers, the highest peak first."""
    entries = [path.read_bytes() for path in folder.glob(f"*{_SUFFIX}")] if folder else []
    # A worker that was killed as it started has left an empty file.
    return sorted(map(Figures.from_buffer_copy, filter(None, entries)), key=lambda it: -it.peak)
