"""The collectives of data parallelism, built on the few calls that a library must give."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

PIECE_BYTES = 1 << 24
"""The longest message. It bounds the memory that a sum takes, and MPI 3 counts in a C int."""

Arrays = Sequence[np.ndarray]


class Transfer(NamedTuple):
    """Messages that are in flight. Their arrays must be left alone until they have arrived."""

    test: Callable[[], bool]
    """Moves them on without waiting, and says whether all have arrived."""
    wait: Callable[[], object]


ARRIVED = Transfer(lambda: True, lambda: None)
Rounds = Iterator[Transfer]
"""A non-blocking collective. Each `next` starts a transfer, once the one before has arrived."""


def complete(rounds: Rounds) -> None:
    for transfer in rounds:
        transfer.wait()


class Communicator(ABC):
    """Every rank makes the same calls in the same order. Arrays are flat and contiguous, and are
    changed in place. Transfers never match the user's own messages or collectives, which a custom
    node may make while one is in flight."""

    rank: int
    size: int
    blocks = False
    """Whether starting a transfer waits for the other ranks."""
    _received = np.empty(0, np.uint8)

    def reserve(self, nbytes: int) -> None:
        """Makes room to sum an array of this size, so that the sum cannot run out of memory."""
        if len(self._received) < (needed := min(nbytes, PIECE_BYTES) + 8 * self.size):
            self._received = np.empty(needed, np.uint8)

    def sum_in_rank_order(self, array: np.ndarray, divisor: int) -> Rounds:
        """An all-reduce that gives `((rank 0's + rank 1's) + ...) / divisor`. The library only
        moves bytes, and each rank sums one slice. It needs a `reserve` first."""
        length, rank, size = PIECE_BYTES // array.itemsize, self.rank, self.size
        for start in range(0, len(array), length):
            piece = array[start : start + length]
            edges = [len(piece) * at // size for at in range(size + 1)]
            slices = [piece[first:stop] for first, stop in pairwise(edges)]
            own = slices[rank]
            terms = [*np.ndarray((size, len(own)), own.dtype, self._received)]
            terms[rank] = own
            yield self.all_to_all(slices, terms)
            _add_in_order(own, terms, divisor)
            yield self.all_to_all([own] * size, slices)

    def maximum(self, numbers: np.ndarray) -> Rounds:
        """An all-reduce of a few integers."""
        rows = np.tile(numbers, (self.size, 1))
        yield self.all_to_all([numbers] * self.size, [*rows])
        rows.max(0, out=numbers)

    def broadcast(self, array: np.ndarray) -> None:
        """From rank 0."""
        length = PIECE_BYTES // array.itemsize
        for start in range(0, len(array), length):
            self._broadcast(array[start : start + length])

    def broadcast_item(self, item: Any) -> Any:
        """Rank 0's item, which may be anything that can be pickled."""
        data = bytearray() if self.rank else bytearray(pickle.dumps(item))
        self.broadcast(size := np.array([len(data)], np.int64))
        data = bytearray(int(size[0])) if self.rank else data
        self.broadcast(np.frombuffer(data, np.uint8))
        return pickle.loads(data) if self.rank else item

    @abstractmethod
    def all_gather(self, item: Any) -> list[Any]:
        """Each rank's item, which is small."""

    @abstractmethod
    def all_to_all(self, sent: Arrays, received: Arrays) -> Transfer:
        """Both have an array for each rank. A rank sends nothing to itself."""

    @abstractmethod
    def _broadcast(self, array: np.ndarray) -> None: ...

    def _messages(self, arrays: Arrays) -> list[tuple[np.ndarray, int]]:
        """Each array with its rank. Ranks start at their neighbours, so as not to crowd one."""
        others = [*range(self.rank + 1, self.size), *range(self.rank)]
        return [(arrays[rank], rank) for rank in others if len(arrays[rank])]


def _add_in_order(out: np.ndarray, terms: list[np.ndarray], divisor: int) -> None:
    """It overwrites the first term. IEEE rounds each of these exactly, as every engine does."""
    total, *others = terms
    with np.errstate(all="ignore"):
        for term in others:
            total = np.add(total, term, out=out if term is others[-1] else total)
        if divisor != 1:
            np.divide(out, divisor, out=out)
