"""A `Communicator` over mpi4py, and one over a process group of torch.distributed."""

from __future__ import annotations

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np

from graph.distributed.communicators import ARRIVED, Arrays, Communicator, Rounds, Transfer
from graph.engines.errors import GraphError, warn_user

_TAG = 0x70696E61
"""It sets our messages apart from the user's in a process group. Its bytes spell "pina"."""


def communicator_of(comm: Any) -> Communicator:
    if isinstance(comm, Communicator):
        return comm
    # Whoever has a communicator has imported its library, and importing mpi4py would start MPI.
    mpi, dist = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi and isinstance(comm, mpi.Intracomm):
        kind, base = type(comm), mpi.Intracomm
        plain = kind.Allreduce is base.Allreduce and kind.Get_size is base.Get_size
        return (_Mpi if plain else _UsersMpi)(mpi, comm)
    if mpi and isinstance(comm, mpi.Comm):
        _check_not_null(mpi, comm)
        raise GraphError(
            f"comm must be an Intracomm, in which all ranks form one group, not {comm!r}: "
            "pass comm.Merge() for an Intercomm, or MPI.Intracomm(comm) for a plain Comm"
        )
    if dist and dist.is_available():
        if isinstance(comm, dist.ProcessGroup):
            return _ProcessGroup(sys.modules["torch"], comm)
        if isinstance(comm, int) and comm == dist.GroupMember.NON_GROUP_MEMBER:
            raise GraphError("this process is not in the group given as comm: only members pass it")
    raise GraphError(
        "comm must be a communicator such as mpi4py's MPI.COMM_WORLD, or a process group such as "
        f"torch.distributed.group.WORLD, not {comm!r}"
    )


def _check_not_null(mpi: Any, comm: Any) -> None:
    if comm == mpi.COMM_NULL:
        raise GraphError(
            "comm is MPI.COMM_NULL: either it has been freed, or this process is not one of its "
            "members. Only members pass it, and it must outlast the step"
        )


class _Mpi(Communicator):
    """MPI moves messages only while it is being called, so each `test` does some of the work."""

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm
        self._duplicate: Any = None
        self._check_usable()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._main_thread_only = mpi.Query_thread() < mpi.THREAD_SERIALIZED

    def _check_usable(self) -> None:
        """MPI ends the process, and raises nothing, if it is called while it is not running."""
        mpi = self._mpi
        if mpi.Is_finalized():
            raise GraphError("a step with comm cannot be used after MPI.Finalize()")
        if not mpi.Is_initialized():
            raise GraphError("MPI is not initialised: call MPI.Init_thread() before passing comm")
        # The duplicate also tells of a communicator that was freed through another object.
        _check_not_null(mpi, self._comm if self._duplicate is None else self._duplicate)

    def _check_thread(self) -> None:
        if self._main_thread_only and not self._mpi.Is_thread_main():
            self._main_thread_only = False  # one warning is enough
            warn_user(
                "MPI was started for the main thread only, and another thread calls a step with "
                'comm: call it from the main thread, or set mpi4py.rc.thread_level = "multiple"',
                RuntimeWarning,
            )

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
        """Every call of a step begins its messages with this vote, and so the checks are here."""
        self._check_usable()
        self._check_thread()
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

    def __init__(self, mpi: Any, comm: Any) -> None:
        """It may have no handle of the library's, and so `_check_usable` does not apply."""
        self._mpi, self._comm = mpi, comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()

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
