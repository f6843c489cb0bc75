"""Replaces a file atomically, so that a kill or a full disk leaves the earlier one whole."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Gives a temporary file beside `path`, and renames it to `path` if the block succeeds."""
    path = path.resolve()  # a link keeps pointing at the file
    if path.exists() and not path.is_file():
        raise OSError(f"could not write {path}: it is a folder or a device, not a file")
    partial = path.with_name(f".{os.fsdecode(os.fsencode(path.name)[:200])}.partial")
    file = _locked(partial)
    try:
        try:
            file.truncate(0)
            yield file
            if path.exists():
                shutil.copymode(path, partial)
            os.fsync(file.fileno())
            partial.replace(path)
        except BaseException:
            if _is_at(file, partial):
                partial.unlink()
            raise
    finally:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            file.close()
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _locked(path: Path) -> BinaryIO:
    """Saves to one path take turns, and each reuses the partial file of one that was killed."""
    while True:
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb")
        fcntl.flock(file, fcntl.LOCK_EX)
        if _is_at(file, path):  # otherwise the save that held the lock has renamed it
            return file
        file.close()


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
