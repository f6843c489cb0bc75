"""Sums buckets of gradients over the ranks while backward goes on.

No thread does it, since a rank may have only one core and MPI would spin on it. The replay calls
out between launches, and each call moves the transfers on as far as they go without waiting.

The ranks vote before each bucket. If one has failed or has other gradients, no more buckets are
summed early, and the barrier before the update sorts it out.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from graph.compile.ir import HOST, Trace
from graph.compile.passes.hoisting import hoisted
from graph.compile.passes.recompute import cost_of
from graph.core.transaction import uninterrupted
from graph.distributed.barrier import early_vote
from graph.distributed.communicators import ARRIVED, Communicator, Rounds, complete
from graph.engines.base import Engine
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor

COST_PER_POLL = 4 << 20
"""The work between two polls, as `cost_of` counts it: a few tenths of a millisecond on one core."""


class Overlap:
    """The buckets of one call. They are summed one after another, in the same order on all ranks.
    What is in flight holds its arrays, and they hold the workspace."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._transfer = comm, ARRIVED
        self._queue = deque[Rounds]()
        self._summed: list[np.ndarray] = []

    def with_calls(
        self,
        trace: Trace,
        engine: Engine,
        buckets: Sequence[Tensor],
        ballot: Callable[[], int],
        divisor: int,
    ) -> Trace:
        """A planned trace, with a call that starts each of these buckets as soon as it is written,
        and polls after those. `ballot` gives a number that must be equal on all ranks."""
        starts = [
            _call(partial(self._start, index, ballot, divisor), bucket)
            for index, bucket in enumerate(buckets)
        ]
        end = [it.phase for it in trace.instructions].index(Phase.UPDATE)
        code = hoisted([*trace.instructions[:end], *starts], [[it] for it in starts], in_order=True)
        first = code.index(starts[0]) + 1
        polled = self._polled if engine.memory.device.host_visible else self._awaited
        code[first:] = polled(code[first:], starts)
        return replace(trace, instructions=code + trace.instructions[end:])

    def _polled(self, code: list[Launch], starts: list[Launch]) -> Iterator[Launch]:
        work = 0.0
        for it in code:
            yield it
            work = 0 if it in starts else work + cost_of(it)
            if work >= COST_PER_POLL:
                yield _call(partial(self._poll, False))
                work = 0

    def _awaited(self, code: list[Launch], starts: list[Launch]) -> Iterator[Launch]:
        """A device's launches are only queued, so the host sums a bucket as it fills the next."""
        for it in code:
            if it in starts:
                yield _call(partial(self._poll, True))
            yield it
        yield _call(partial(self._poll, True))

    def finish(self) -> list[np.ndarray]:
        """Waits until nothing is in flight. It returns the leading buckets that were summed."""
        self._advance(waits=True)
        summed, self._summed = self._summed, []
        return summed

    def sum_the_rest(
        self, engine: Engine, buckets: Sequence[Tensor], summed: Sequence[np.ndarray], divisor: int
    ) -> None:
        for index, bucket in enumerate(buckets):
            array = summed[index] if index < len(summed) else _on_host(engine, bucket)
            if index >= len(summed):
                complete(self._comm.sum_in_rank_order(array, divisor))
            if not engine.memory.device.host_visible:
                engine.memory.write(bucket, array)

    def _start(
        self, index: int, ballot: Callable[[], int], divisor: int, engine: Engine, bucket: Tensor
    ) -> list[Tensor]:
        engine.synchronize()
        self._queue.append(self._rounds(index, ballot(), _on_host(engine, bucket), divisor))
        return self._poll(False, engine)

    def _poll(self, waits: bool, _: Engine) -> list[Tensor]:
        if self._queue:
            uninterrupted(self._advance, waits)
        return []

    def _advance(self, waits: bool) -> None:
        while self._queue:
            if waits:
                self._transfer.wait()
            elif not self._transfer.test():
                return
            self._transfer = ARRIVED
            try:
                self._transfer = next(self._queue[0])
            except StopIteration:
                self._queue.popleft()

    def _rounds(self, index: int, ballot: int, array: np.ndarray, divisor: int) -> Rounds:
        if index == len(self._summed) and (yield from early_vote(self._comm, (index, ballot))):
            yield from self._comm.sum_in_rank_order(array, divisor)
            self._summed.append(array)


def _call(function: Callable[..., list[Tensor]], *ins: Tensor) -> Launch:
    return Launch(HOST, (), ins, (False,), "", Phase.BACKWARD, function)


def _on_host(engine: Engine, bucket: Tensor) -> np.ndarray:
    memory = engine.memory
    return memory.view(bucket) if memory.device.host_visible else memory.download(bucket)
