"""Data parallelism over an mpi4py communicator.

Each call of a step meets the other ranks exactly once before it changes anything: on its way to the
update, or else as it fails. So an error on one rank is an error on all, and none is left waiting.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.engines.tensor import Tensor

_Result = TypeVar("_Result")


class Ranks:
    def __init__(self, comm: Any) -> None:
        try:
            from mpi4py import MPI
        except ImportError:
            raise GraphError("comm needs mpi4py: install pinarena's `mpi` extra") from None
        if not isinstance(comm, MPI.Intracomm):
            raise GraphError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}")
        self._mpi, self._comm = MPI, comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._met = False

    def together(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Runs something that calls `meet`, and meets in its place if it fails before that."""
        self._met = False
        try:
            return function(*args)
        except BaseException as error:
            if not self._met:
                self.meet(error=error)
            raise

    def meet(self, agreed: int = 0, error: BaseException | None = None) -> None:
        """Raises unless every rank got here without an error, and with the same `agreed`."""
        self._met = True
        votes = np.array([error is not None, agreed, -agreed], np.int64)
        self._comm.Allreduce(self._mpi.IN_PLACE, votes, self._mpi.MAX)
        if votes[0]:
            reports = self._comm.allgather(error and f"{type(error).__name__}: {error}")
            if error is None:
                failures = [
                    f"rank {rank} failed: {text}" for rank, text in enumerate(reports) if text
                ]
                raise GraphError("; ".join(failures))
        elif votes[1] != -votes[2]:
            raise GraphError(
                "the ranks disagree: each needs the same parameters, trainable alike, "
                "and the same optimizer, options, lr and accumulate"
            )

    def broadcast(self, states: Sequence[State]) -> None:
        """Gives every rank the values of rank 0."""
        for state in states:
            array = state.read()
            self._comm.Bcast(array.reshape(-1))
            state.write(array)

    def sum(self, settings: int, engine: Engine, *regions: Tensor) -> list[Tensor]:
        """Meets the others, and then sums each flat region over the ranks, in place."""
        engine.synchronize()
        self.meet(hash((settings, *(region.size for region in regions))) >> 2)
        for region in regions:
            on_host = engine.device == "cpu"
            array = engine.memory.view(region) if on_host else engine.memory.download(region)
            self._comm.Allreduce(self._mpi.IN_PLACE, array, self._mpi.SUM)
            if not on_host:
                engine.memory.write(region, array)
        return []
