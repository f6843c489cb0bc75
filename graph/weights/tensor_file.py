"""One safetensors file: written whole or not at all, read in place, and checked."""

from __future__ import annotations

import fcntl
import json
import mmap
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors

from graph.engines.checksums import bytes_of, checksum
from graph.engines.dtypes import named
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec

CHECKSUMS = "pinarena/checksums"
METADATA = "__metadata__"
_FLOATS = {"F16": "<f2", "BF16": "bfloat16", "F32": "<f4", "F64": "<f8"}
_INTEGERS = {f"{kind.upper()}{8 * n}": f"<{kind}{n}" for kind in "iu" for n in (1, 2, 4, 8)}
_CODES = {**_FLOATS, **_INTEGERS, "BOOL": "?"}
_STORED_AS = {it if name == "BF16" else np.dtype(it).name: name for name, it in _CODES.items()}
_EDITED = "the file is damaged or, if it was edited on purpose, must be saved without its metadata"


class Stored(NamedTuple):
    """A tensor in a file. Its bytes are a view of a memory map, so that a checkpoint loads without
    room for a second copy of it."""

    key: str
    dtype: str
    shape: Shape
    data: memoryview
    checksum: object
    """None if the file has no checksums."""

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def verify(self) -> None:
        if self.dtype not in _CODES:
            raise GraphError(f"{self.key!r} is stored as {self.dtype}, which cannot be read")
        if self.checksum is not None and self.actual_checksum() != self.checksum:
            raise GraphError(f"{self.key!r} does not match its checksum: {_EDITED}")

    def actual_checksum(self) -> str:
        return _text(checksum(self.data, zlib.crc32(f"{self.dtype}{[*self.shape]}".encode())))

    def array(self) -> np.ndarray:
        """A read-only view."""
        return np.ndarray(self.shape, named(_CODES[self.dtype]), self.data)


def read_file(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """Its tensors and its metadata. The library checks the layout. It would copy each array, and it
    does not tell where one lies, so the header is then read here."""
    with path.open("rb") as file:
        try:
            # By descriptor, since a save may replace the path meanwhile.
            with safetensors.safe_open(f"/dev/fd/{file.fileno()}", "np"):
                data = _mapped(file)
        except safetensors.SafetensorError as error:
            raise GraphError(f"it is truncated, damaged or not safetensors: {error}") from None
    start = 8 + int.from_bytes(data[:8], "little")
    header = parse_json(bytes(data[8:start]), "its header")
    metadata = header.pop(METADATA, None) or {}
    checksums = _checksums(metadata)
    tensors = {}
    for key, it in header.items():
        if not isinstance(it, dict):
            raise GraphError(f"its header is damaged at {key!r}")
        expected = None if checksums is None else checksums.get(key) or ""
        tensors[key] = _stored(key, it, data[start:], expected)
    return tensors, metadata


def _mapped(file: BinaryIO) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _stored(key: str, entry: dict[str, Any], data: memoryview, expected: object) -> Stored:
    span = data[slice(*entry["data_offsets"])]
    return Stored(key, entry["dtype"], tuple(entry["shape"]), span, expected)


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GraphError(f"{what} is damaged: {error}") from None
    if not isinstance(parsed, dict):
        raise GraphError(f"{what} is damaged: it is no JSON object")
    return parsed


def _checksums(metadata: dict[str, str]) -> dict[str, Any] | None:
    if CHECKSUMS not in metadata:
        return None
    checksums = parse_json(metadata[CHECKSUMS], "its list of checksums")
    if checksums.get(METADATA) != _of_metadata(metadata):
        raise GraphError(f"its metadata does not match its checksum: {_EDITED}")
    return checksums


def _of_metadata(metadata: Mapping[str, str]) -> str:
    """Of our header alone, since other tools add keys of their own."""
    return _text(zlib.crc32(metadata.get("pinarena", "").encode()))


def _text(crc: int) -> str:
    return f"{crc:08x}"


class Source(NamedTuple):
    """A tensor to write. It is read only when its turn comes, since it may be on a device."""

    spec: Spec
    read: Callable[[], np.ndarray]


def write_file(path: Path, tensors: Mapping[str, Source], metadata: dict[str, str]) -> None:
    """The library's writer is not used: it takes all arrays at once, and a kill leaves a temporary
    file whose name only it knew."""
    header: dict[str, Any] = {}
    end = 0
    for key in sorted(tensors, key=lambda key: -tensors[key].spec.dtype.itemsize):  # for alignment
        shape, dtype = tensors[key].spec
        start, end = end, end + prod(shape) * dtype.itemsize
        header[key] = {
            "dtype": _STORED_AS[dtype.name],
            "shape": shape,
            "data_offsets": [start, end],
        }
    checksums = dict.fromkeys(header, _text(0)) | {METADATA: _of_metadata(metadata)}

    def encoded() -> bytes:
        fields = metadata | {CHECKSUMS: json.dumps(checksums)}
        text = json.dumps({METADATA: fields} | header, ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    try:
        size = len(encoded())
    except UnicodeEncodeError as error:
        raise GraphError(f"a parameter's name is not valid Unicode: {error}") from None
    if size > 10**8:
        raise GraphError(f"the metadata takes {size} bytes, and safetensors reads at most 10**8")
    with _replacing(path) as file:
        try:
            file.seek(size)
            for key in header:
                file.write(bytes_of(tensors[key].read()))
            file.flush()
            # From the file, so that they hold even if another thread wrote to an array meanwhile.
            written = _mapped(file)[size:] if end else memoryview(b"")
            for key, it in header.items():
                checksums[key] = _stored(key, it, written, None).actual_checksum()
            file.seek(0)
            file.write(encoded())
            file.flush()
        except OSError as error:
            raise OSError(f"could not write {path}, which is as it was: {error}") from None


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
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
        with suppress(OSError):  # it would try again to write what a full disk refused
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
        if _is_at(file, path):  # or the save before has renamed it
            return file
        file.close()


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
