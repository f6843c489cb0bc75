"""Data parallelism over an mpi4py communicator or a torch.distributed process group.

Each call of a step passes one barrier with the other ranks before it changes anything: on its way
to the update, or else as it fails. At the barrier the ranks vote on errors, so an error on one rank
is an error on all, and none is left waiting. Tracing and planning involve no other rank.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graph.communicators import communicator_of
from graph.compile.recorder import Gradients, GradientTransform, Recorder
from graph.compile.update import Updaters
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.engines.launch import Phase
from graph.engines.tensor import Tensor


class _Changes(NamedTuple):
    """What an update changes on one rank, by numbers that are the same on all."""

    parameters: tuple[int, ...] = ()
    """Positions in the optimizer, of those that have gradients."""
    statistics: tuple[int, ...] = ()
    """Positions in what `start` was given, of those that forward passes wrote."""


class _Incomplete(Exception):
    """Other ranks have gradients for more parameters. Its argument is a set of them all."""


def _digest(item: Any) -> int:
    return zlib.crc32(repr(item).encode())


class Ranks:
    """The `Replicas` of one step. Every rank calls `start`, and then makes the same calls."""

    def __init__(self, comm: Any) -> None:
        self._comm = communicator_of(comm)
        self.rank, self.size = self._comm.rank, self._comm.size
        self._owes_barrier = False
        self._model: list[State] = []
        self._statistics: tuple[int, ...] = ()

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Surrounds code that passes a barrier. If it fails first, that carries the error."""
        self._owes_barrier = True
        try:
            yield
        except BaseException as error:
            if self._owes_barrier:
                self._barrier(error=error)
            raise

    def start(self, model: Sequence[State], others: Sequence[State], layout: object = None) -> None:
        """Gives every rank the values of rank 0, if they agree on `layout` and on the states'
        specs. Those of the `model` that forward passes write will follow rank 0 from now on."""
        states = [*model, *others]
        self.agree([layout, len(model), *(state.tensor.spec for state in states)])
        self._model = list(model)
        for state in states:  # in turn, so that there is never a second copy of them all
            self._broadcast([state])

    def agree(self, item: object) -> None:
        """A barrier that raises unless the item prints alike on all ranks."""
        self._barrier(_digest(item))

    def together(self, function: Callable[..., Any], *args: Any) -> Any:
        self._statistics = tuple[int, ...]()
        elsewhere = None
        with self.sharing_errors():
            try:
                result = function(*args)
            except _Incomplete as incomplete:
                (elsewhere,) = incomplete.args
            if elsewhere is not None:
                result = function(*args, elsewhere)
        # Running statistics followed each rank's own data. All go on from those of rank 0.
        self._broadcast([self._model[i] for i in self._statistics])
        return result

    def all_reduce(self, optimizer: Updaters, options: object) -> GradientTransform:
        return partial(self._record_all_reduce, optimizer, options)

    def _record_all_reduce(
        self, optimizer: Updaters, options: object, recorder: Recorder, grads: Gradients
    ) -> Gradients:
        """Gathers the gradients into one flat region for each dtype, and sums those."""
        ctx, variant, regions, views = recorder.ctx, recorder.variant, [], {}
        # The optimizer's order is the same on every rank, whatever graph it runs.
        reached = {
            p: i for i, p in enumerate(optimizer.params) if p in grads or p in variant.elsewhere
        }
        for dtype in dict.fromkeys(p.dtype for p in reached):
            sizes = {p: p.state.tensor.size for p in reached if p.dtype == dtype}
            region, start = ctx.empty((sum(sizes.values()),), dtype), 0
            for p, size in sizes.items():
                part = ctx.reshape(region.narrow(0, start, size), p.shape)
                views[p] = ctx.copy(part, grads.get(p, 0.0))
                start += size
            regions.append(region)
        written = variant.window.written | recorder.written if variant.calls else ()
        statistics = [i for i, state in enumerate(self._model) if state in written]
        changes = _Changes(tuple(reached.values()), tuple(statistics))
        call = _digest((options, variant.calls, variant.training))
        recorder.tracer.phase = Phase.UPDATE
        function = partial(self._sum, optimizer, call, changes)
        recorder.tracer.call(function, regions, list, "all-reduce")
        return views

    def _sum(
        self, optimizer: Updaters, call: int, changes: _Changes, engine: Engine, *regions: Tensor
    ) -> list[Tensor]:
        """Passes the barrier, and then sums each flat region over the ranks, in place."""
        trainable = tuple([p.requires_grad for p in optimizer.params])
        settings = hash((call, optimizer.fingerprint(), trainable)) >> 2
        engine.synchronize()
        # Ranks that lack some gradients run again, with zeros for them, and the others wait.
        found = self._barrier(settings, changes)
        while len({it.parameters for it in found}) > 1:
            self._owes_barrier = True
            if (reached := _union(it.parameters for it in found)) != changes.parameters:
                raise _Incomplete(frozenset[Parameter](optimizer.params[i] for i in reached))
            found = self._barrier(settings, changes)
        self._statistics = _union(it.statistics for it in found)
        for region in regions:
            on_host = engine.memory.device.host_visible
            array = engine.memory.view(region) if on_host else engine.memory.download(region)
            self._comm.all_reduce(array, "SUM")
            if not on_host:
                engine.memory.write(region, array)
        return []

    def _barrier(
        self, agreed: int = 0, changes: _Changes | None = None, error: BaseException | None = None
    ) -> list[Any]:
        """Raises unless every rank got here without an error, and with the same `agreed`. Returns
        the `changes` of them all, or only one if they are equal."""
        self._owes_barrier = False
        own = hash(changes or ()) >> 2
        votes = np.array([error is not None, agreed, -agreed, own, -own], np.int64)
        self._comm.all_reduce(votes, "MAX")
        if votes[0]:
            reports = self._comm.all_gather(error and f"{type(error).__name__}: {error}")
            if error is None:
                failures = [
                    f"rank {rank} failed: {text}" for rank, text in enumerate(reports) if text
                ]
                raise GraphError("; ".join(failures))
            return []
        if votes[1] != -votes[2]:
            raise GraphError(
                "the ranks disagree: each needs the same parameters, trainable alike, the same "
                "optimizer, options, lr, mode, accumulate and on_nonfinite, and the same calls "
                "and flushes"
            )
        return [changes] if votes[3] == -votes[4] else self._comm.all_gather(changes)

    def _broadcast(self, states: Sequence[State]) -> None:
        """Gives every rank the values of rank 0, in one message."""
        arrays = [state.read() for state in states]
        parts = [array.reshape(-1).view(np.uint8) for array in arrays]
        if not any(map(len, parts)):
            return
        message = parts[0] if len(parts) == 1 else np.concatenate(parts)
        self._comm.broadcast(message)
        received = np.split(message, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
        for state, array, part in zip(states, arrays, received) if self.rank else ():
            state.write(part.view(array.dtype).reshape(array.shape))


def _union(groups: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(sorted(set().union(*groups)))
