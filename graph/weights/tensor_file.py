"""Reads and writes one safetensors file, with a checksum for each tensor."""

from __future__ import annotations

import json
import mmap
import zlib
from collections.abc import Callable, Mapping
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors

from graph.engines.checksums import bytes_of, checksum
from graph.engines.dtypes import named
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec
from graph.weights.atomic import replacing

CHECKSUMS = "pinarena/checksums"
METADATA = "__metadata__"
_FLOATS = {"F16": "<f2", "BF16": "bfloat16", "F32": "<f4", "F64": "<f8"}
_INTEGERS = {f"{kind.upper()}{8 * n}": f"<{kind}{n}" for kind in "iu" for n in (1, 2, 4, 8)}
_CODES = {**_FLOATS, **_INTEGERS, "BOOL": "?"}
_STORED_AS = {it if name == "BF16" else np.dtype(it).name: name for name, it in _CODES.items()}
_EDITED = "the file is damaged or, if it was edited on purpose, must be saved without its metadata"
_MAX_HEADER_BYTES = 10**8  # the library's limit
# Files that are often mistaken for safetensors, by their first bytes.
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer, and not the weights: run `git lfs pull`",
    b"PK\3\4": "it is a zip archive, as torch.save and numpy.savez write, and not safetensors: "
    "open it with that library, and give the arrays to load_state_dict",
}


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
            raise GraphError(
                f"{self.key!r} is stored as {self.dtype}, which cannot be read: convert it to one "
                f"of {', '.join(_FLOATS)}"
            )
        if self.checksum is not None and self.actual_checksum() != self.checksum:
            raise GraphError(f"{self.key!r} does not match its checksum: {_EDITED}")

    def actual_checksum(self) -> str:
        return _hex(checksum(self.data, zlib.crc32(f"{self.dtype}{[*self.shape]}".encode())))

    def array(self) -> np.ndarray:
        """A read-only view."""
        return np.ndarray(self.shape, named(_CODES[self.dtype]), self.data)


def read_file(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """Its tensors and its metadata. The library checks the layout. It would copy each array, and it
    does not tell where one lies, so the header is then read here."""
    if path.exists() and not path.is_file():
        raise GraphError("it is a pipe or a device, and only a file can be mapped into memory")
    with path.open("rb") as file:
        try:
            # By descriptor, since a save may replace the path meanwhile.
            with safetensors.safe_open(f"/dev/fd/{file.fileno()}", "np"):
                data = _mapped(file)
        except safetensors.SafetensorError as error:
            raise GraphError(_cause_of(error, file)) from None
    start = 8 + int.from_bytes(data[:8], "little")
    header = parse_json(bytes(data[8:start]), "its header")
    metadata = header.pop(METADATA, None) or {}
    checksums = _checksums(metadata)
    tensors = {}
    for key, it in header.items():
        if not (isinstance(it, dict) and isinstance(it["dtype"], str)):
            raise GraphError(f"its header is damaged at {key!r}")
        expected = None if checksums is None else checksums.get(key) or ""
        tensors[key] = _stored(key, it, data[start:], expected)
    return tensors, metadata


def _cause_of(error: Exception, file: BinaryIO) -> str:
    """Why the library refused a file. It reports another format as a header that is too large, and
    its older releases report a dtype that they lack as damage."""
    start = file.read(32)
    for magic, cause in _OTHER_FORMATS.items():
        if start.startswith(magic):
            return cause
    file.seek(8)
    size = int.from_bytes(start[:8], "little")
    try:
        header = parse_json(file.read(size) if size <= _MAX_HEADER_BYTES else b"", "its header")
    except GraphError:
        header = {}
    header.pop(METADATA, None)
    for key, it in header.items():
        dtype = it.get("dtype") if isinstance(it, dict) else None
        if isinstance(dtype, str) and dtype not in _CODES and not _library_knows(dtype):
            return (
                f"{key!r} is stored as {dtype!r}, which safetensors {safetensors.__version__} does "
                "not know: upgrade safetensors, unless the file is damaged"
            )
    return f"it is truncated, damaged or not safetensors: {error}"


def _library_knows(dtype: str) -> bool:
    empty_tensor = {"dtype": dtype, "shape": [0], "data_offsets": [0, 0]}
    try:
        safetensors.deserialize(_with_length(json.dumps({"empty": empty_tensor}).encode()))
    except safetensors.SafetensorError:
        return False
    return True


def _with_length(header: bytes) -> bytes:
    """The header as a file starts with it. Spaces pad it, so that the tensors are aligned."""
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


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
    if checksums.get(METADATA) != _metadata_checksum(metadata):
        raise GraphError(f"its metadata does not match its checksum: {_EDITED}")
    return checksums


def _metadata_checksum(metadata: Mapping[str, str]) -> str:
    """The checksum covers only our own entry, since other tools add theirs to the metadata."""
    return _hex(zlib.crc32(metadata.get("pinarena", "").encode()))


def _hex(crc: int) -> str:
    return f"{crc:08x}"


class Source(NamedTuple):
    """A tensor to write. It is read only when its turn comes, since it may be on a device."""

    spec: Spec
    read: Callable[[], np.ndarray]


def write_file(path: Path, tensors: Mapping[str, Source], metadata: dict[str, str]) -> None:
    """The library's writer is not used. It needs all arrays on the host at once, and a kill leaves
    behind a temporary file with a random name, which no later save could remove."""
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
    checksums = dict.fromkeys(header, _hex(0)) | {METADATA: _metadata_checksum(metadata)}

    def encoded() -> bytes:
        fields = metadata | {CHECKSUMS: json.dumps(checksums)}
        return _with_length(json.dumps({METADATA: fields} | header, ensure_ascii=False).encode())

    try:
        size = len(encoded())
    except UnicodeEncodeError as error:
        raise GraphError(f"a parameter's name is not valid Unicode: {error}") from None
    if size > _MAX_HEADER_BYTES:
        raise GraphError(f"the metadata takes {size} bytes, and safetensors reads at most 10**8")
    with replacing(path) as file:
        try:
            file.seek(size)
            for key in header:
                file.write(bytes_of(tensors[key].read()))
            file.flush()
            # The checksums are taken from the file, since another thread may change an array.
            written = _mapped(file)[size:] if end else memoryview(b"")
            for key, it in header.items():
                checksums[key] = _stored(key, it, written, None).actual_checksum()
            file.seek(0)
            file.write(encoded())
            file.flush()
        except OSError as error:
            raise OSError(f"could not write {path}, which is as it was: {error}") from None
