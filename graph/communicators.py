"""What data parallelism needs of a communicator, over mpi4py and over torch.distributed."""

from __future__ import annotations

import pickle
import sys
from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np

from graph.engines.errors import GraphError

Reduction = Literal["SUM", "MAX"]
PIECE_BYTES = 1 << 30  # Open MPI counts the items of a message in a C int


class Communicator(ABC):
    """Every rank makes the same calls in the same order. Arrays are flat and contiguous, and are
    changed in place."""

    rank: int
    size: int

    def all_reduce(self, array: np.ndarray, reduction: Reduction) -> None:
        for piece in _pieces(array):
            self._all_reduce(piece, reduction)

    def broadcast(self, array: np.ndarray) -> None:
        """From rank 0."""
        for piece in _pieces(array):
            self._broadcast(piece)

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
    def _all_reduce(self, array: np.ndarray, reduction: Reduction) -> None: ...

    @abstractmethod
    def _broadcast(self, array: np.ndarray) -> None: ...


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    if array.nbytes <= PIECE_BYTES:
        return [array]
    length = PIECE_BYTES // array.itemsize
    return [array[start : start + length] for start in range(0, len(array), length)]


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

    def _all_reduce(self, array: np.ndarray, reduction: Reduction) -> None:
        self._comm.Allreduce(self._mpi.IN_PLACE, array, getattr(self._mpi, reduction))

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

    def _all_reduce(self, array: np.ndarray, reduction: Reduction) -> None:
        operation = getattr(self._dist.ReduceOp, reduction)
        self._dist.all_reduce(self._tensor(array), operation, self._group)

    def _broadcast(self, array: np.ndarray) -> None:
        self._dist.broadcast(self._tensor(array), group=self._group, group_src=0)

    def all_gather(self, item: Any) -> list[Any]:
        items = [None] * self.size
        self._dist.all_gather_object(items, item, self._group)
        return items
