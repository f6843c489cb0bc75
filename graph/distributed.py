"""Data parallelism over an mpi4py communicator or a torch.distributed process group.

Each call of a step passes one barrier with the other ranks before it changes anything: on its way
to the update, or else as it fails. At the barrier the ranks vote on errors, so an error on one rank
is an error on all, and none is left waiting. Tracing and planning involve no other rank.
If forward passes wrote state, such as running statistics, a second barrier follows the update.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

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


class Shared(Protocol):
    """An array that each rank has a copy of."""

    def layout(self) -> object:
        """Its shape and dtype."""

    def read(self) -> np.ndarray: ...

    def write(self, array: np.ndarray) -> None: ...


class SharedState:
    def __init__(self, state: State) -> None:
        self.state, self.read, self.write = state, state.read, state.write

    def layout(self) -> object:
        return self.state.tensor.spec


class _Call(NamedTuple):
    """What the other ranks are told of a plan."""

    options: int
    calls: int
    """How many calls' gradients it updates with."""
    reached: tuple[int, ...]
    """The positions in the optimizer of the parameters that have gradients."""
    written: list[int]


class _Incomplete(Exception):
    """Other ranks have gradients for more parameters. Its argument is a set of them all."""


def _digest(item: Any) -> int:
    return zlib.crc32(repr(item).encode())


class Ranks:
    """The `Replicas` of one step. Every rank calls `start`, and then makes the same calls."""

    def __init__(self, comm: Any) -> None:
        self._comm = communicator_of(comm)
        self.rank, self.size = self._comm.rank, self._comm.size
        self.written: set[int] = set()
        """The positions in the model of what forward passes have written since the last update."""
        self._model: Sequence[Shared] = ()
        self._layouts: list[object] = []
        self._positions: dict[State, int] = {}
        self._inside = self._owes_barrier = self._follows = False

    @contextmanager
    def one_call(self) -> Iterator[None]:
        """Surrounds all the work of a call. If that fails early, the barrier carries the error."""
        if self._inside:
            yield
            return
        self._inside, self._owes_barrier, self._follows = True, True, False
        try:
            yield
            if self._follows:
                self._follow_rank_zero()
        except BaseException as error:
            if self._owes_barrier:
                self._barrier(error=error)
            raise
        finally:
            self._inside = False

    def start(self, model: Sequence[Shared], others: Sequence[Shared], options: object) -> None:
        """Gives every rank the values of rank 0, if they agree on the layouts and the options.
        Whatever forward passes write of the `model` follows rank 0 after each update."""
        layouts = [it.layout() for it in (*model, *others)]
        self._barrier(_digest((options, len(model), layouts)))
        self._model, self._layouts, self.written = model, layouts, set()
        self._positions = {it.state: i for i, it in enumerate(model) if isinstance(it, SharedState)}
        for it, layout in zip((*model, *others), layouts):
            # In turn, so that there is never a second copy of them all.
            self._broadcast([it] if layout else [])
        self._owes_barrier = True

    def together(self, function: Callable[..., Any], *args: Any) -> Any:
        with self.one_call():
            try:
                return function(*args)
            except _Incomplete as incomplete:
                (elsewhere,) = incomplete.args
            return function(*args, elsewhere)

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
        written = [self._positions[it] for it in recorder.written if it in self._positions]
        call = _Call(
            _digest((options, variant.training)), variant.calls, (*reached.values(),), written
        )
        recorder.tracer.phase = Phase.UPDATE
        recorder.tracer.call(partial(self._sum, optimizer, call), regions, list, "all-reduce")
        return views

    def _sum(
        self, optimizer: Updaters, call: _Call, engine: Engine, *regions: Tensor
    ) -> list[Tensor]:
        """Passes the barrier, and then sums each flat region over the ranks, in place."""
        agreed = _digest((call.options, call.calls, self._settings(optimizer)))
        self.written.update(call.written)
        follows = bool(call.calls and self.written)
        engine.synchronize()
        # Ranks that lack some gradients run again, with zeros for them, and the others wait.
        while len(found := self._barrier(agreed, call.reached, follows)) > 1:
            self._owes_barrier = True
            if (reached := _union(found)) != call.reached:
                raise _Incomplete(frozenset[Parameter](optimizer.params[i] for i in reached))
        for region in regions:
            on_host = engine.memory.device.host_visible
            array = engine.memory.view(region) if on_host else engine.memory.download(region)
            self._comm.all_reduce(array, "SUM")
            if not on_host:
                engine.memory.write(region, array)
        return []

    def _settings(self, optimizer: Updaters) -> object:
        """What must print alike on all ranks at each call."""
        return optimizer.fingerprint(), bytes([p.requires_grad for p in optimizer.params])

    def _follow_rank_zero(self) -> None:
        """Running statistics followed each rank's own data. All go on from those of rank 0."""
        model, layouts = self._model, self._layouts
        # A buffer that a rank has given another shape is a cache of that rank's own.
        resized = tuple([i for i, it in enumerate(model) if it.layout() != layouts[i]])
        found = self._barrier(item=(tuple(sorted(self.written)), resized))
        written, resized = [_union(column) for column in zip(*found)]
        self.written = set()
        self._broadcast([model[i] for i in written if i not in resized])

    def _barrier(
        self,
        agreed: int = 0,
        item: tuple[Any, ...] = (),
        follows: bool = False,
        error: BaseException | None = None,
    ) -> list[Any]:
        """Raises unless every rank got here without an error, and with the same `agreed`. Returns
        their items, or only one if they are equal. If any rank `follows`, all owe one more."""
        self._owes_barrier, own = False, hash(item) >> 2
        votes = np.array([error is not None, agreed, -agreed, own, -own, follows], np.int64)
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
                "the ranks disagree: each needs the same parameters and buffers, trainable alike, "
                "the same optimizer, options, lr, mode, accumulate and on_nonfinite, and the same "
                "calls and flushes"
            )
        self._owes_barrier = self._follows = bool(votes[5])
        return [item] if votes[3] == -votes[4] else self._comm.all_gather(item)

    def _broadcast(self, states: Sequence[Shared]) -> None:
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
