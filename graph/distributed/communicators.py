"""What data parallelism needs of a communicator, over mpi4py and over torch.distributed."""

from __future__ import annotations

import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from graph.engines.errors import GraphError

PIECE_BYTES = 1 << 24
"""The longest message. It bounds the memory that a sum takes, and MPI counts in a C int."""
_TAG = 0x70696E61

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


def communicator_of(comm: Any) -> Communicator:
    if isinstance(comm, Communicator):
        return comm
    # Whoever has a communicator has imported its library, and importing mpi4py would start MPI.
    mpi, dist = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi and isinstance(comm, mpi.Intracomm):
        kind, base = type(comm), mpi.Intracomm
        plain = kind.Allreduce is base.Allreduce and kind.Get_size is base.Get_size
        return (_Mpi if plain else _UsersMpi)(mpi, comm)
    if dist and dist.is_available():
        if isinstance(comm, dist.ProcessGroup):
            return _ProcessGroup(sys.modules["torch"], comm)
        if isinstance(comm, int) and comm == dist.GroupMember.NON_GROUP_MEMBER:
            raise GraphError("this process is not in the group given as comm: only members pass it")
    raise GraphError(
        "comm must be a communicator such as mpi4py's MPI.COMM_WORLD, or a process group such as "
        f"torch.distributed.group.WORLD, not {comm!r}"
    )


class _Mpi(Communicator):
    """MPI moves messages only while it is being called, so each `test` does some of the work."""

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._duplicate: Any = None

    @property
    def _private(self) -> Any:
        """The one duplicate of the user's communicator, which is freed when that is."""
        if self._duplicate is None:
            comm, key = self._mpi.Intracomm(self._comm), _key_of_duplicates(self._mpi)
            if comm.Get_attr(key) is None:
                comm.Set_attr(key, comm.Dup())
            self._duplicate = comm.Get_attr(key)
        return self._duplicate

    def maximum(self, numbers: np.ndarray) -> Rounds:
        request = self._private.Iallreduce(self._mpi.IN_PLACE, numbers, self._mpi.MAX)
        yield Transfer(request.Test, request.Wait)

    def all_to_all(self, sent: Arrays, received: Arrays) -> Transfer:
        comm, kind = self._private, self._mpi.Request
        requests = [comm.Irecv(*it) for it in self._messages(received)]
        requests += [comm.Isend(*it) for it in self._messages(sent)]
        return Transfer(partial(kind.Testall, requests), partial(kind.Waitall, requests))

    def _broadcast(self, array: np.ndarray) -> None:
        self._comm.Bcast(array)

    def all_gather(self, item: Any) -> list[Any]:
        return self._comm.allgather(item)


@cache
def _key_of_duplicates(mpi: Any) -> int:
    return mpi.Comm.Create_keyval(delete_fn=lambda comm, key, duplicate: duplicate.Free())


class _UsersMpi(_Mpi):
    """A subclass with ranks or an `Allreduce` of its own. Everything goes through its `Allreduce`,
    `Bcast` and `allgather`, since the library's other calls may not reach the same ranks."""

    blocks = True

    def maximum(self, numbers: np.ndarray) -> Rounds:
        self._comm.Allreduce(self._mpi.IN_PLACE, numbers, self._mpi.MAX)
        yield ARRIVED

    def all_to_all(self, sent: Arrays, received: Arrays) -> Transfer:
        copies = {id(array): array.tobytes() for array in sent}  # each is pickled only once
        found = self.all_gather([copies[id(array)] for array in sent])
        for array, rank in self._messages(received):
            array[...] = np.frombuffer(found[rank][self.rank], array.dtype)
        return ARRIVED


class _ProcessGroup(Communicator):
    """The group's own threads move messages. Only waiting for one tells that it has arrived, so a
    transfer that is tested is waited for in another thread."""

    def __init__(self, torch: Any, group: Any) -> None:
        self._tensor, self._dist, self._group = torch.from_numpy, torch.distributed, group
        self.rank, self.size = group.rank(), group.size()
        if "cpu:" not in (backends := self._dist.get_backend_config(group)):
            raise GraphError(
                f"the process group given as comm ({backends}) cannot send tensors on the CPU: "
                'pass torch.distributed.new_group(backend="gloo")'
            )
        self._waiter = ThreadPoolExecutor(1, "pinarena-ranks")

    def all_to_all(self, sent: Arrays, received: Arrays) -> Transfer:
        works = [
            start([self._tensor(array)], rank, _TAG)
            for start, arrays in [(self._group.recv, received), (self._group.send, sent)]
            for array, rank in self._messages(arrays)
        ]
        waiting: list[Future[None]] = []

        def wait_here() -> None:
            for work in works:
                work.wait()

        def test() -> bool:
            waiting[:] = waiting or [self._waiter.submit(wait_here)]
            return waiting[0].done() and waiting[0].result() is None

        return Transfer(test, lambda: waiting[0].result() if waiting else wait_here())

    def _broadcast(self, array: np.ndarray) -> None:
        self._dist.broadcast(self._tensor(array), group=self._group, group_src=0)

    def all_gather(self, item: Any) -> list[Any]:
        items = [None] * self.size
        self._dist.all_gather_object(items, item, self._group)
        return items
