"""Safetensors files: written whole or not at all, and read in place."""

from __future__ import annotations

import json
import mmap
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from graph.engines.arrays import check_cast
from graph.engines.dtypes import is_float
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape

_FLOATS = {"F16": "<f2", "BF16": "<u2", "F32": "<f4", "F64": "<f8"}
_INTEGERS = {"I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?"}


class TensorFile:
    """A file whose arrays are views of a memory map, so that a checkpoint loads without room for a
    second copy of it.

    The library checks the file and reads its header. It would copy each array, and it does not tell
    where one lies, so the offsets alone are read here.
    """

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            try:
                with safetensors.safe_open(path, "np") as checked:
                    self.names = set(checked.keys())
                    self.metadata: dict[str, str] = checked.metadata() or {}
                    slices = {name: checked.get_slice(name) for name in self.names}
                    self._specs = {k: (it.get_shape(), it.get_dtype()) for k, it in slices.items()}
            except safetensors.SafetensorError as error:
                raise GraphError(f"it is truncated, damaged or not safetensors: {error}") from None
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = 8 + int.from_bytes(self._bytes[:8], "little")
        header = json.loads(self._bytes[8:start])
        self._offsets = {name: start + header[name]["data_offsets"][0] for name in self.names}

    def shape(self, name: str) -> Shape:
        return tuple(self._specs[name][0])

    def array(self, name: str, dtype: np.dtype) -> np.ndarray:
        """Read-only, unless it had to be converted."""
        shape, stored = self._specs[name]
        if (code := (_FLOATS if is_float(dtype) else _INTEGERS).get(stored)) is None:
            raise GraphError(f"{name!r} is stored as {stored}, which cannot be read as {dtype}")
        array: np.ndarray = np.ndarray(shape, code, self._bytes, self._offsets[name])
        if stored == "BF16":  # NumPy has no bfloat16, which is the top half of a float32
            array = array.astype(np.uint32)
            array <<= 16
            array = array.view(np.float32)
        check_cast(array, dtype, repr(name))
        return np.require(array, dtype, ["ALIGNED"])


def write_tensors(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    with _replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"could not write {path}, which is as it was: {error}") from None


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path = path.resolve()  # a link keeps pointing at the file
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        temporary.touch(exist_ok=False)
        usual_mode = temporary.stat().st_mode
        yield temporary
        shutil.copymode(path, temporary) if path.exists() else temporary.chmod(usual_mode)
        _sync(temporary)
        temporary.replace(path)
        _sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
