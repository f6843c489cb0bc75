"""Addresses for buffers that are only handles. A region is a range of addresses, and its pages are
the buffers behind it. So a block may be larger than any one buffer, and may lie across several."""

from __future__ import annotations

import itertools
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from arena.devices.wgpu.adapter import Adapter, Buffer

ALIGNMENT = 256
_REGION_BITS = 40
MAX_BYTES = 1 << _REGION_BITS - 2
_LEAST_PAGE = 32 << 20

_END = itemgetter(0)
_numbers = itertools.count(1)  # never used twice, so that a stale address finds no region
_regions: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()


class Piece(NamedTuple):
    """The part of a range of addresses that lies in one page."""

    buffer: Buffer
    offset: int
    nbytes: int
    start: int
    """The bytes of the range that come before it."""


class Region:
    """With no size it has `MAX_BYTES` of addresses, and gets pages as they are first used."""

    def __init__(self, adapter: Adapter, nbytes: int | None = None) -> None:
        self.nbytes = MAX_BYTES if nbytes is None else nbytes
        self._adapter, self._growing = adapter, threading.Lock()
        self._pages: list[tuple[int, Buffer]] = []  # each with the offset at which it ends
        number = next(_numbers)
        self.address = number << _REGION_BITS
        _regions[number] = self
        if nbytes is not None:
            self._commit(nbytes)

    @property
    def committed(self) -> int:
        return self._pages[-1][0] if self._pages else 0

    def _commit(self, stop: int) -> None:
        # Each page that a kernel touches takes a binding, so a larger region gets larger pages.
        with self._growing:
            while (start := self.committed) < stop:
                wanted = min(max(stop - start, start // 4, _LEAST_PAGE), self.nbytes - start)
                size = min(-(-wanted // ALIGNMENT) * ALIGNMENT, self._adapter.limits.buffer_bytes)
                self._pages.append((start + size, self._adapter.buffer(size, self)))

    def pieces(self, address: int, nbytes: int) -> list[Piece]:
        at = first = address - self.address
        stop = first + nbytes
        if stop > self.committed:
            self._commit(stop)
        pieces, page = [], bisect_right(self._pages, at, key=_END)
        while at < stop:
            end, buffer = self._pages[page]
            pieces.append(Piece(buffer, at - (end - buffer.size), min(end, stop) - at, at - first))
            at, page = end, page + 1
        return pieces


def region_at(address: int) -> Region | None:
    return _regions.get(address >> _REGION_BITS)


def pieces_of(address: int, nbytes: int) -> list[Piece]:
    """Where these bytes lie, in order."""
    if not nbytes:
        return []
    region = region_at(address)
    if region is None or address + nbytes > region.address + region.nbytes:
        raise ValueError(f"no wgpu device has {nbytes} bytes at {address:#x}")
    return region.pieces(address, nbytes)


def joined(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The fewest ranges that cover the same addresses. Each is a start and a stop."""
    runs: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(runs[-1][1], stop)
        else:
            runs.append((start, stop))
    return runs
