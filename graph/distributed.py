"""Data parallelism over an mpi4py communicator.

Each call of a step passes exactly one barrier with the other ranks before it changes anything: on
its way to the update, or else as it fails. At the barrier the ranks vote on errors, so an error on
one rank is an error on all, and none is left waiting.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from graph.compile.group import StepGroup
from graph.compile.recorder import Gradients, GradientTransform, Recorder
from graph.compile.step import Source, Step
from graph.compile.update import Updater, Updaters
from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.engines.launch import Phase
from graph.engines.tensor import Tensor


class DataParallelStep(Step):
    """A step that every rank of a communicator calls, each on its own share of the batch."""

    def __init__(
        self,
        graph: Source,
        optimizer: Updater | Sequence[Updater] | None,
        accumulate: int,
        memory_budget: int | str | None,
        comm: Any,
    ) -> None:
        self._ranks = ranks = Ranks(comm)
        parameters = graph.schedule.parameters.values()
        with ranks.sharing_errors():
            if optimizer is None:
                raise GraphError("comm needs an optimizer: it averages gradients for an update")
            group = StepGroup(
                graph.engine,
                optimizer,
                accumulate=accumulate,
                memory_budget=memory_budget,
                replicas=ranks,
            )
            super().__init__(graph, group)
            moments = Updaters(optimizer).moments()
            states = [graph.rng, *(p.state for p in parameters), *moments]
            layout = [self._accumulate, *(state.tensor.spec for state in states)]
            ranks.barrier(zlib.crc32(repr(layout).encode()))
            ranks.broadcast(states)
            for parameter in parameters:
                parameter.version.cell.value += 1

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        with self._ranks.sharing_errors():
            outputs = super().__call__(*args, **inputs)
        if self.accumulated == 0 and self._latest is not None:
            # Running statistics followed each rank's own data. All go on from those of rank 0.
            self._ranks.broadcast(self._latest.statistics)
        return outputs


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
        self._passed_barrier = False

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Surrounds code that calls `barrier`. If it fails first, the barrier carries the error."""
        self._passed_barrier = False
        try:
            yield
        except BaseException as error:
            if not self._passed_barrier:
                self.barrier(error=error)
            raise

    def barrier(self, agreed: int = 0, error: BaseException | None = None) -> None:
        """Raises unless every rank got here without an error, and with the same `agreed`."""
        self._passed_barrier = True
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

    def all_reduce(self, optimizer: Updater) -> GradientTransform:
        return partial(self._record_all_reduce, optimizer)

    def _record_all_reduce(
        self, optimizer: Updater, recorder: Recorder, grads: Gradients
    ) -> Gradients:
        """Gathers the gradients into one flat region for each dtype, and sums those."""
        ctx, regions, views = recorder.ctx, [], {}
        for dtype in dict.fromkeys(grad.dtype for grad in grads.values()):
            group = {p: grad for p, grad in grads.items() if grad.dtype == dtype}
            region, start = ctx.empty((sum(grad.size for grad in group.values()),), dtype), 0
            for p, grad in group.items():
                part = ctx.reshape(region.narrow(0, start, grad.size), grad.shape)
                views[p] = ctx.copy(part, grad)
                start += grad.size
            regions.append(region)
        recorder.tracer.phase = Phase.UPDATE
        recorder.tracer.call(partial(self._sum, optimizer), regions, list, "all-reduce")
        return views

    def _sum(self, optimizer: Updater, engine: Engine, *regions: Tensor) -> list[Tensor]:
        """Passes the barrier, and then sums each flat region over the ranks, in place."""
        settings = optimizer.fingerprint()
        engine.synchronize()
        self.barrier(hash((settings, *(region.size for region in regions))) >> 2)
        for region in regions:
            on_host = engine.memory.device.host_visible
            array = engine.memory.view(region) if on_host else engine.memory.download(region)
            self._comm.Allreduce(self._mpi.IN_PLACE, array, self._mpi.SUM)
            if not on_host:
                engine.memory.write(region, array)
        return []
