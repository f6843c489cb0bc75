"""What data parallelism needs of a communicator, over mpi4py and over torch.distributed."""

from __future__ import annotations

import pickle
import sys
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np

from graph.engines.errors import GraphError

PIECE_BYTES = 1 << 24
"""The longest message. It bounds the memory that a sum takes, and MPI counts in a C int."""


class Communicator(ABC):
    """Every rank makes the same calls in the same order. Arrays are flat and contiguous, and are
    changed in place."""

    rank: int
    size: int
    _received = np.empty(0, np.uint8)

    def sum_in_rank_order(self, array: np.ndarray, divisor: int) -> None:
        """An all-reduce that gives `((rank 0's + rank 1's) + ...) / divisor`. The library only
        moves bytes, and each rank sums one slice. The length is a multiple of `size`."""
        length = max(PIECE_BYTES // array.itemsize // self.size, 1) * self.size
        for start in range(0, len(array), length):
            piece = array[start : start + length]
            if len(self._received) < piece.nbytes:
                self._received = np.empty(piece.nbytes, np.uint8)
            slices = piece.view(np.uint8).reshape(self.size, -1)
            received = self._received[: piece.nbytes].reshape(slices.shape)
            self._all_to_all(slices, received)
            terms = [*received.view(array.dtype)]
            terms[self.rank] = slices[self.rank].view(array.dtype)
            _add_in_order(terms[self.rank], terms, divisor)
            self._all_gather_rows(slices)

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
    def maximum(self, numbers: np.ndarray) -> None:
        """An all-reduce of a few integers."""

    @abstractmethod
    def _all_to_all(self, sent: np.ndarray, received: np.ndarray) -> None:
        """Both have a row of bytes for each rank. A rank need not receive its own."""

    @abstractmethod
    def _all_gather_rows(self, rows: np.ndarray) -> None:
        """Each rank gives its own row of bytes to all."""

    @abstractmethod
    def _broadcast(self, array: np.ndarray) -> None: ...


def _add_in_order(out: np.ndarray, terms: list[np.ndarray], divisor: int) -> None:
    """It overwrites the first term. IEEE rounds each of these exactly, as every engine does."""
    total, *others = terms
    with np.errstate(all="ignore"):
        for term in others:
            total = np.add(total, term, out=out if term is others[-1] else total)
        if divisor != 1:
            np.divide(out, divisor, out=out)


def communicator_of(comm: Any) -> Communicator:
    # Whoever has a communicator has imported its library, and importing mpi4py would start MPI.
    mpi, dist = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi and isinstance(comm, mpi.Intracomm):
        return _Mpi(mpi, comm)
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
    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()

    def maximum(self, numbers: np.ndarray) -> None:
        self._comm.Allreduce(self._mpi.IN_PLACE, numbers, self._mpi.MAX)

    def _all_to_all(self, sent: np.ndarray, received: np.ndarray) -> None:
        starts = range(0, sent.size, length := sent.shape[1])
        layout = [length * (rank != self.rank) for rank in range(self.size)], [*starts]
        self._comm.Alltoallv([sent, layout], [received, layout])

    def _all_gather_rows(self, rows: np.ndarray) -> None:
        self._comm.Allgather(self._mpi.IN_PLACE, rows)

    def _broadcast(self, array: np.ndarray) -> None:
        self._comm.Bcast(array)

    def all_gather(self, item: Any) -> list[Any]:
        return self._comm.allgather(item)


class _ProcessGroup(Communicator):
    def __init__(self, torch: Any, group: Any) -> None:
        self._tensor, self._dist, self._group = torch.from_numpy, torch.distributed, group
        self.rank, self.size = group.rank(), group.size()
        if "cpu:" not in (backends := self._dist.get_backend_config(group)):
            raise GraphError(
                f"the process group given as comm ({backends}) cannot send tensors on the CPU: "
                'pass torch.distributed.new_group(backend="gloo")'
            )

    def maximum(self, numbers: np.ndarray) -> None:
        self._dist.all_reduce(self._tensor(numbers), self._dist.ReduceOp.MAX, self._group)

    def _all_to_all(self, sent: np.ndarray, received: np.ndarray) -> None:
        self._dist.all_to_all_single(self._tensor(received), self._tensor(sent), group=self._group)

    def _all_gather_rows(self, rows: np.ndarray) -> None:
        # Broadcasts write in place, where gloo's own all-gather copies through a temporary.
        start = partial(self._dist.broadcast, group=self._group, async_op=True)
        for work in [start(row, group_src=rank) for rank, row in enumerate(self._tensor(rows))]:
            work.wait()

    def _broadcast(self, array: np.ndarray) -> None:
        self._dist.broadcast(self._tensor(array), group=self._group, group_src=0)

    def all_gather(self, item: Any) -> list[Any]:
        items = [None] * self.size
        self._dist.all_gather_object(items, item, self._group)
        return items
