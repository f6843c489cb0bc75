"""Keeps the ranks of one compiled step in agreement.

Each call of a step passes one barrier with the other ranks before it changes anything: on its way
to the update, or else as it fails. At the barrier the ranks vote on errors, so an error on one rank
is an error on all, and none is left waiting. Tracing and planning involve no other rank.
Before the barrier, `overlap.py` may have summed some gradients, but only in the workspace.
If forward passes wrote state, such as running statistics, a second barrier follows the update.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from graph.compile.ir import Trace
from graph.compile.record.recorder import Gradients, GradientTransform, Recorder
from graph.compile.step.group import AllReduceSpec
from graph.core.access import Versions
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.core.transaction import uninterrupted
from graph.distributed.adapters import communicator_of
from graph.distributed.barrier import NO_SETTINGS, Digests, Settings, barrier, digest
from graph.distributed.buckets import gather
from graph.distributed.overlap import Overlap
from graph.distributed.shared_state import Shared, SharedState, broadcast
from graph.engines.base import Engine
from graph.engines.checksums import bytes_of, checksum
from graph.engines.dtypes import INT64
from graph.engines.launch import Phase
from graph.engines.tensor import Tensor

_CALL, _ALL_REDUCE = "what they are doing", "all-reduce"
_serials = itertools.count()
_requires_grad = attrgetter("_requires_grad")


class _Call(NamedTuple):
    """What the other ranks are told of a plan."""

    settings: Settings
    updates: bool
    reached: tuple[int, ...]
    """The positions in the optimizer of the parameters that have gradients."""
    written: list[int]
    """The positions in the model of the state that its forward changes."""
    divisor: int
    draws: bool
    early: int
    """How many buckets are started during backward."""
    layout: int
    """A digest of the buckets and of `reached`."""


class _Behind(Exception):
    """Other ranks have gradients for more parameters, or a higher random counter. Its argument is
    a set of the parameters that only they have gradients for."""


class Ranks:
    """The `Replicas` of one step. Every rank calls `start`, and then makes the same calls."""

    def __init__(self, comm: Any) -> None:
        self.comm, self._comm = comm, communicator_of(comm)
        self.rank, self.size = self._comm.rank, self._comm.size
        self.written: set[int] = set()
        """The positions in the model of what forward passes have written since the last update."""
        self.edited = False
        """Whether anything but this step may have changed the optimizer's parameters or state."""
        self.rng = State((2,), INT64)
        """The seed and the random counter, if the ranks are to keep their counters in step."""
        self._serial, self._version = -1, 0
        self._overlap = Overlap(self._comm)
        self._first_uses: dict[int, int] = {}
        self._trained = Versions(())
        self._model: Sequence[Shared] = ()
        self._layouts: list[object] = []
        self._positions: dict[State, int] = {}
        self._inside = self._owes_barrier = self._owes_broadcast = False

    @contextmanager
    def one_call(self) -> Iterator[None]:
        """Surrounds all the work of a call. If that fails early, the barrier carries the error."""
        if self._inside:
            yield
            return
        self._inside, self._owes_barrier, self._owes_broadcast = True, True, False
        self.edited |= self._versions() != self._version
        try:
            yield
            if self._owes_broadcast:
                self._broadcast_written()
        except BaseException as error:
            if self._owes_barrier:
                uninterrupted(self._report, error)
            raise
        finally:
            self._inside = False
            self.note_versions()

    def start(
        self,
        model: Sequence[Shared],
        others: Sequence[Shared],
        options: Mapping[str, object],
        digests: Digests,
        used: Sequence[int],
    ) -> None:
        """Gives every rank the values of rank 0, if they agree on the layouts and all the rest.
        Whatever forward passes write of the `model` is broadcast after each update. `used` has
        positions in the optimizer, in the order in which forward uses those parameters."""
        layouts = [it.layout() for it in (*model, *others)]
        shapes = "the shapes of their parameters, buffers and optimizer state"
        digests = {shapes: digest((len(model), layouts)), **digests}
        self._barrier(Settings({_CALL: "starting a step", **options}), digests)
        self._serial, used = self._comm.broadcast_item((next(_serials), used))
        self._first_uses = {position: turn for turn, position in enumerate(used)}
        self._model, self._layouts, self.written = model, layouts, set()
        self._positions = {it.state: i for i, it in enumerate(model) if isinstance(it, SharedState)}
        for it, layout in zip((*model, *others), layouts):
            # In turn, so that there is never a second copy of them all.
            broadcast(self._comm, [it] if layout else [])
        self._owes_barrier = True

    def run_collective(self, function: Callable[..., Any], *args: Any) -> Any:
        with self.one_call():
            try:
                return function(*args)
            except _Behind as behind:
                (elsewhere,) = behind.args
            return function(*args, elsewhere)

    def note_versions(self) -> None:
        """Whatever has changed the parameters so far did so on all ranks alike."""
        self._version = self._versions()

    def all_reduce(self, spec: AllReduceSpec) -> GradientTransform:
        self._spec, self._optimizer = spec, spec.optimizer
        self._trained = Versions(spec.optimizer.params)
        return self._record_all_reduce

    def overlapped(self, trace: Trace, engine: Engine) -> Trace:
        update = [it for it in trace.instructions if it.phase is Phase.UPDATE]
        all_reduce: Any = next(it for it in update if it.label == _ALL_REDUCE)
        (call,) = all_reduce.function.args
        if not (early := all_reduce.ins[: call.early]):
            return trace
        return self._overlap.with_calls(
            trace, engine, early, lambda: hash((call.layout, self._counter(call))), call.divisor
        )

    def _record_all_reduce(self, recorder: Recorder, grads: Gradients) -> Gradients:
        variant, summed = recorder.variant, self._spec.parameters
        # The optimizer's order is the same on every rank, whatever graph it runs.
        reached = [i for i, p in enumerate(summed) if p in grads or p in variant.elsewhere]
        order = sorted(reached, key=lambda i: self._first_uses.get(i, -1))[::-1]
        buckets = gather(recorder, grads, [summed[i] for i in order])
        self._comm.reserve(max([it.nbytes for it in buckets.tensors], default=0))
        written = [self._positions[it] for it in recorder.written if it in self._positions]
        settings = {
            _CALL: "calling a step" if recorder.outputs else "flushing a step",
            **self._spec.options,
            "g.training": variant.training,
            "the modules that are in evaluation": sorted(
                scope.path() or scope.kind for scope in recorder.schedule.evaluating()
            ),
        }
        call = _Call(
            Settings(settings),
            bool(variant.calls),
            tuple(reached),
            written,
            variant.calls * self.size if self._spec.averages else 1,
            self.rng in recorder.written,
            0 if self._comm.blocks or self.size == 1 else buckets.early,
            digest((order, [it.spec for it in buckets.tensors])),
        )
        recorder.tracer.phase = Phase.UPDATE
        recorder.tracer.call(partial(self._sum, call), buckets.tensors, list, _ALL_REDUCE)
        return buckets.views

    def _sum(self, call: _Call, engine: Engine, *buckets: Tensor) -> list[Tensor]:
        """Passes the barrier, and then sums in place the buckets that are not summed yet."""
        summed = self._overlap.finish()
        digests = self._digests()
        digests["which step to run"] = self._serial
        digests["how many calls are waiting"] = self._spec.waiting()
        self.written.update(call.written)
        flags = call.updates and bool(self.written), self.edited
        engine.synchronize()
        # A rank that lacks some gradients runs again, with zeros for them, and the others wait. So
        # does one whose random counter lags, since it may have drawn another rank's numbers.
        own = call.reached, self._counter(call)
        while len(found := self._barrier(call.settings, digests, own, flags)) > 1:
            reached, counters = map(_union, zip(*found))
            if len(counters) <= 1 and all(it[0] == reached for it in found):
                break
            self._owes_barrier = True
            if lags := call.draws and own[1] != counters[-1:]:
                self.rng.write([self.rng.read()[0], counters[-1]])
            if (lacking := {*reached} - {*call.reached}) or lags:
                raise _Behind(frozenset[Parameter](self._spec.parameters[i] for i in lacking))
        if self.edited:
            self._compare_values()
        self._overlap.sum_the_rest(engine, buckets, summed, call.divisor)
        return []

    def _counter(self, call: _Call) -> tuple[int, ...]:
        """The random counter, if the call draws."""
        return (int(self.rng.on_host()[1]),) if call.draws else ()

    def _report(self, error: BaseException) -> None:
        """Tells the other ranks, at the barrier where they wait for this one."""
        self._overlap.finish()
        self._barrier(NO_SETTINGS, {}, error=error)

    def _digests(self) -> dict[str, int]:
        """The digests of the settings that may change at any call."""
        return {
            "requires_grad": hash((*map(_requires_grad, self._optimizer.params),)),
            "the optimizer or its options": self._optimizer.fingerprint(),
        }

    def _versions(self) -> int:
        """It changes when the optimizer's parameters do."""
        return sum(self._trained.now())

    def _values(self) -> Iterator[np.ndarray]:
        """The parameters that train, and their optimizer's state."""
        optimizer = self._optimizer
        states = [*(p.state for p in optimizer.params if p.requires_grad), *optimizer.moments()]
        return map(State.on_host, states)

    def _compare_values(self) -> None:
        """Something other than this step has changed some rank's parameters, such as a load."""
        self._owes_barrier = True
        sums = digest([checksum(bytes_of(array)) for array in self._values()])
        what = "the values of their parameters or optimizer state, which all must load alike"
        self._barrier(NO_SETTINGS, {what: sums}, flags=(self._owes_broadcast, False))
        self.edited = False

    def _broadcast_written(self) -> None:
        """Running statistics followed each rank's own data. All go on from those of rank 0."""
        model, layouts = self._model, self._layouts
        # A buffer that a rank has given another shape is a cache of that rank's own.
        resized = tuple([i for i, it in enumerate(model) if it.layout() != layouts[i]])
        found = self._barrier(NO_SETTINGS, {}, (tuple(sorted(self.written)), resized))
        written, resized = [_union(column) for column in zip(*found)]
        self.written = set()
        broadcast(self._comm, [model[i] for i in written if i not in resized])

    def _barrier(
        self,
        settings: Settings,
        digests: Digests,
        item: tuple[Any, ...] = (),
        flags: tuple[bool, bool] = (False, False),
        error: BaseException | None = None,
    ) -> list[Any]:
        """If any rank sets the first flag, all go on to `_broadcast_written` and its barrier. If
        any sets the second, all count as `edited`."""
        self._owes_barrier = False
        items, broadcasts, edited = barrier(self._comm, settings, digests, item, flags, error)
        self._owes_barrier = self._owes_broadcast = bool(broadcasts)
        self.edited |= bool(edited)
        return items


def _union(groups: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(sorted(set().union(*groups)))
