"""The base of an engine whose launches are only queued, so that their faults are found later."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from arena import Arena
from graph.engines.base import Counter, Engine, Replay
from graph.engines.errors import BadIndexError
from graph.engines.gpu.status import StatusWord
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Operands
from graph.engines.memory import Copies
from graph.engines.tensor import Spec, Tensor


class Batch(Protocol):
    """Launches as a device takes them. It keeps any scratch that it allocated."""

    def queue(self) -> None:
        """Puts them on the device's queue, and does not wait."""

    def timed(self) -> list[float]:
        """Runs them, and returns the seconds that the device took over each."""


class QueuedEngine(Engine):
    """A subclass gives `prepare`, and its kernels obey the status word."""

    def __init__(self, arena: Arena) -> None:
        super().__init__(arena)
        self.status = StatusWord(self.memory)

    @abstractmethod
    def prepare(self, launches: Sequence[Launch], reused: bool) -> Batch:
        """Does all that can fail, such as compiling and allocating, before anything runs. A batch
        that is `reused` will be queued many times."""

    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        # A fault is found later, so it is blamed on the node that the output was made for.
        first = outs[0] if outs else None
        label = None if first is None else getattr(first.buffer, "label", None)
        with self.status.locked():
            self._queue([Launch(kernel, outs, ins, params, label or "")])

    def replay(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> Replay:
        return _Replay(self.prepare(launches, reused=True), self.status, launches, counters)

    def commit(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> None:
        with self.status.one_pass():
            self.status.raise_fault()
            self._queue(launches)
            self.status.raise_fault()
            for counter in counters:
                counter.cell.value += 1

    def _queue(self, launches: Sequence[Launch]) -> None:
        batch = self.prepare(launches, reused=False)
        self.status.unchecked |= _checks_indices(launches)
        batch.queue()

    def one_pass(self) -> AbstractContextManager[None]:
        return self.status.one_pass()

    def synchronize(self) -> None:
        with self.status.locked():
            if self.status.unchecked:
                self.status.raise_fault()  # reading the word waits for the queue
            else:
                self.memory.device.synchronize()

    def fetch(self, copies: Copies, after: Replay | None = None) -> None:
        stays = self.memory.device.is_array  # a result that stays on the device needs no wait
        with self.status.read_with([it for it in copies if not stays(it[0])]):
            if after is not None:
                after.run()
        for array, tensor in copies:
            if stays(array):
                self.memory.deliver(array, tensor)

    def call(
        self,
        function: Callable[..., Sequence[Tensor]],
        ins: Sequence[Any],
        specs: Callable[[], Sequence[Spec]],
        label: str,
        keeps_inputs: bool = False,
    ) -> Sequence[Tensor]:
        with self.memory.device.activate():  # so that the function's work is in order with ours
            return function(self, *ins)


def _checks_indices(launches: Sequence[Launch]) -> bool:
    """Whether any of them can set the status word."""
    return any(KERNELS[launch.kernel].checks for launch in launches)


class _Replay:
    """Only a replay with counters, which ends a step, waits for the device to report faults."""

    def __init__(
        self,
        batch: Batch,
        status: StatusWord,
        launches: Sequence[Launch],
        counters: Sequence[Counter],
    ) -> None:
        self._batch, self._status, self._counters = batch, status, counters
        self._launches = launches  # the batch has only addresses: these keep the memory
        self._checks = _checks_indices(launches)

    def run(self) -> None:
        self._status.unchecked |= self._checks
        self._batch.queue()
        if self._counters:
            self._count()

    def timed(self) -> list[float]:
        self._status.unchecked |= self._checks
        seconds = self._batch.timed()
        self._count()
        return seconds

    def _count(self) -> None:
        # The counters go up before the wait: if a Ctrl-C ends the wait, the device still finishes.
        self._advance(1)
        try:
            self._status.raise_fault()
        except BadIndexError:
            self._advance(-1)
            raise

    def _advance(self, by: int) -> None:
        for counter in self._counters:
            counter.cell.value += by
