"""Checks on what arrays hold: no NaN, and no change between forward and backward."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np

from arena import POISON, devices
from graph.core.saver import Saver
from graph.engines.base import Engine
from graph.engines.dtypes import is_float, is_narrow
from graph.engines.errors import GraphError
from graph.engines.tensor import Tensor

# The checksums are kept among a saver's inputs, at a position that no input has, so that they are
# dropped with its saves.
_CHECKSUMS = -1
MAY_BE_POISON = (
    "Rounding to bfloat16 drops poison's bits, so it is either an ordinary NaN or a read of dead "
    "or uninitialised bytes."
)


class NaNs(NamedTuple):
    where: str
    poison: bool | None
    """None if their bits cannot tell, since rounding to a narrow float makes all NaNs alike."""

    def __str__(self) -> str:
        return f"{'poison' if self.poison else 'NaN'} {self.where}"


def locate(mask: np.ndarray) -> str:
    """Says how many elements the mask marks, and which is the first."""
    first = [int(i) for i in np.unravel_index(mask.argmax(), mask.shape)]
    return f"in {np.count_nonzero(mask):,} of {mask.size:,} elements, first at {first}"


def _poison_bits() -> dict[int, list[Any]]:
    """By item size, poison as it is and after casts between the float types."""
    words = np.full(2, POISON, np.uint32)
    forms = [words.view(dtype) for dtype in ("f4", "f8", "f2")]
    forms.append((words & 0xFFFF0000).view("f4"))  # as bfloat16, widened
    forms.append(forms[1].astype(np.float32))
    wide = {size: [f.astype(f"f{size}").view(f"u{size}")[0] for f in forms] for size in (4, 8)}
    return wide | {2: [words.view("u2")[0]]}


_POISON_BITS = _poison_bits()


def find_nans(engine: Engine, tensor: Any) -> NaNs | None:
    """Arithmetic hands a NaN's payload on, with either sign, so poison is known by its bits."""
    if not isinstance(tensor, Tensor) or not is_float(tensor.dtype):
        return None
    array = on_host(engine, tensor)
    mask = np.asarray(np.isnan(array))
    if not mask.any():
        return None
    bits = np.abs(array[mask]).view(f"u{array.itemsize}")
    poison = bool(np.isin(bits, _POISON_BITS[array.itemsize]).any())
    return NaNs(locate(mask), None if is_narrow(array.dtype) and not poison else poison)


def note_checksums(engine: Engine, saver: Saver) -> None:
    """Notes a checksum of each array that a custom node has saved."""
    saver.save_input(_CHECKSUMS, checksums(engine, saves_by_name(saver)))


def verify_checksums(engine: Engine, saver: Saver) -> None:
    if noted := saver.inputs.get(_CHECKSUMS):
        compare_checksums(noted, checksums(engine, saves_by_name(saver)))


def saves_by_name(saver: Saver) -> dict[str, Any]:
    items = {f"saved array {position}": item for position, item in enumerate(saver.saved)}
    return items | {f"input {position}": item for position, item in saver.inputs.items()}


def checksums(engine: Engine, items: dict[str, Any]) -> dict[str, int]:
    return {
        f"{what} (shape {item.shape})": zlib.crc32(on_host(engine, item).tobytes())
        for what, item in items.items()
        if isinstance(item, Tensor) or devices.kind_of(item)
    }


def compare_checksums(noted: dict[str, int], now: dict[str, int]) -> None:
    for what, checksum in noted.items():
        if now.get(what) != checksum:
            raise GraphError(
                f"{what} was changed between this node's forward and its backward. A save keeps "
                "an array alive and does not copy it: save a copy, or write to it after backward"
            )


def on_host(engine: Engine, item: Any) -> np.ndarray:
    if isinstance(item, Tensor):
        return (
            engine.memory.view(item)
            if engine.memory.device.host_visible
            else engine.memory.download(item)
        )
    return devices.to_host(item)
