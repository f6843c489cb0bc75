"""Cuts attention's queries into slices, so that the scores in scratch have a bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod

from graph.engines.gpu.lowering import ranges
from graph.engines.tensor import Shape

SLICE_SCORES = 2**24
"""The most scores that lie in scratch at once, unless the smallest possible slice has more."""

Range = tuple[int, int]  # its start and its length


def row_major_slices(shape: Shape, most: int, unit: int = 1) -> Iterator[tuple[Range, ...]]:
    """Cuts a shape into slices of at most `most` elements, each with a range for every axis. They
    follow each other in row-major order, and the first is the largest. The last axis is cut only
    at multiples of `unit`, even if that makes a slice larger."""
    last = len(shape) - 1
    axis = next((axis for axis in range(last) if prod(shape[axis + 1 :]) <= most), last)
    inner = shape[axis + 1 :]
    outer = [[(i, 1) for i in range(n)] for n in shape[:axis]]
    cut = ranges(shape[axis], most // max(prod(inner), 1), 1 if inner else unit)
    return product(*outer, cut, *[[(0, n)] for n in inner])
