"""The folder in which compiled code is kept between processes."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """`$XDG_CACHE_HOME/pinarena`, by default `~/.cache/pinarena`. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "pinarena"


def key(*inputs: object) -> str:
    """A part of a file name that changes whenever the `repr` of an input does."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def cached_file(name: str, build: Callable[[Path], object]) -> Path:
    """The cached file `name`. If it is missing, `build(path)` writes it first.

    Raises OSError if the folder cannot be written.
    """
    path = folder() / name
    if not path.exists():
        _write_atomically(path, build)
    return path


def cached_bytes(name: str, build: Callable[[], bytes]) -> bytes:
    """The bytes cached under `name`, or those of `build()` if they are missing or damaged.

    If the folder cannot be written, each process builds for itself.
    """
    path = folder() / name
    with suppress(OSError):
        stored = path.read_bytes()
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(data).digest() == checksum:
            return data
    data = build()
    with suppress(OSError):
        _write_atomically(path, lambda new: new.write_bytes(hashlib.sha256(data).digest() + data))
    return data


def _write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Writes elsewhere and renames, so that another process never reads half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        new = Path(scratch, path.name)
        write(new)
        new.replace(path)
