"""Finds arrays that share memory, on the host or on a GPU."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from arena.devices import address_of


def overlapping(
    arrays: Sequence[Any], written: Collection[int], trained: Collection[int] = ()
) -> tuple[int, int] | None:
    """The positions of two arrays that share memory, of which one is written or both train."""
    arrays = [*map(_addresses_of, arrays)]
    bounds = [(*np.lib.array_utils.byte_bounds(it), at) for at, it in enumerate(arrays) if it.size]
    reaching: list[tuple[int, int]] = []
    for start, stop, at in sorted(bounds):
        reaching = [it for it in reaching if it[0] > start]
        for _, other in reaching:
            clash = at in written or other in written or (at in trained and other in trained)
            if clash and np.shares_memory(arrays[at], arrays[other]):
                return min(at, other), max(at, other)
        reaching.append((stop, at))
    return None


def _addresses_of(array: Any) -> np.ndarray:
    """For NumPy to compare, and never to read. The host and its GPUs have no address in common."""
    if type(array) is np.ndarray:
        return array
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}"}
    interface = {"version": 3, "data": (address_of(array), True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface)) if array.size else np.empty(0)
