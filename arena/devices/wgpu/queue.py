"""The dispatches that wait for the next submission, in one order with the arenas' fills."""

from __future__ import annotations

import os
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import groupby
from math import inf
from operator import itemgetter
from queue import SimpleQueue
from typing import Any, TypeVar

from arena._shim import FillLog
from arena.devices.wgpu.adapter import Adapter, Dispatch, Read
from arena.devices.wgpu.moves import Moves
from arena.devices.wgpu.regions import joined, region_at

_Result = TypeVar("_Result")
# With more than these waiting, the next addition submits them first.
_MAX_ADDITIONS = 4096
_MAX_UPLOADED_BYTES = 256 << 20


class Queue:
    """Submissions run on a thread of their own. Ctrl-C interrupts only the main thread, so it can
    end a wait, but can never lose a dispatch or run it twice."""

    def __init__(self, adapter: Adapter) -> None:
        self.fills, self.moves = FillLog(), Moves(adapter)
        self._adapter, self._pid = adapter, os.getpid()
        self._waiting: deque[tuple[int, Sequence[Dispatch]]] = deque()
        """Each addition, with the count of the fills that came before it."""
        self._ordered: list[Dispatch] = []
        self._uploaded = 0
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        threading.Thread(target=self._serve, name="pinarena wgpu", daemon=True).start()

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "a wgpu device does not survive a fork: start the process with 'spawn'"
            )

    def add(self, dispatches: Sequence[Dispatch], uploaded: int = 0) -> None:
        """They stay together, in one submission. `uploaded` is the memory that they hold."""
        self.check_process()
        if len(self._waiting) >= _MAX_ADDITIONS or self._uploaded >= _MAX_UPLOADED_BYTES:
            self.submit([])
        self._uploaded += uploaded
        self._waiting.append((self.fills.total, dispatches))

    def submit(self, reads: Sequence[Read]) -> None:
        """Submits all that is waiting, makes the reads after it, and waits."""
        self._run(lambda: self._submit(reads))

    def timed(self, groups: Sequence[Sequence[Dispatch]]) -> list[float]:
        self.submit([])
        return self._run(lambda: self._adapter.timed(groups))

    def _run(self, job: Callable[[], _Result]) -> _Result:
        self.check_process()
        future: Future[_Result] = Future()
        self._jobs.put((job, future))
        return future.result()

    def _serve(self) -> None:
        while True:
            job, future = self._jobs.get()
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
            del job, future  # they would keep buffers and arrays until the next job

    def _submit(self, reads: Sequence[Read]) -> None:
        count = len(self._waiting)  # the fills that these come after are all in the log by now
        fills = deque(struct.iter_unpack("4Q", self.fills.take()))
        for _ in range(count):
            before, dispatches = self._waiting.popleft()
            self._fill_up_to(before, fills)
            self._ordered += dispatches
        self._fill_up_to(inf, fills)
        self._uploaded = 0
        self._adapter.submit(self._ordered, reads)  # if memory runs out, they wait for the next
        self._ordered = []

    def _fill_up_to(self, number: float, fills: deque[tuple[int, ...]]) -> None:
        """A block is often poisoned as it dies and again as it is issued, which is one dispatch."""
        taken = []
        while fills and fills[0][0] < number:
            taken.append(fills.popleft())
        for word, alike in groupby(taken, itemgetter(3)):
            for start, stop in joined((start, start + nbytes) for _, start, nbytes, _ in alike):
                self._fill(start, stop - start, word)

    def _fill(self, start: int, nbytes: int, word: int) -> None:
        if (region := region_at(start)) is None:  # its arena has gone
            return
        # Bytes that get no page cannot be read either, and that attempt raises the error.
        with suppress(MemoryError):
            region.pieces(start, nbytes)
        nbytes = min(nbytes, region.address + region.committed - start)
        self._ordered += self.moves.fill(start, max(nbytes, 0), word)
