"""A compiled plan's launches as a captured CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence

from graph.engines.base import Counter
from graph.engines.cuda.driver import CapturedGraph
from graph.engines.cuda.launcher import Launcher, checks_indices
from graph.engines.errors import BadIndexError
from graph.engines.launch import Launch


class GraphReplay:
    """Only a replay with counters, which ends a step, waits for the GPU to report faults."""

    def __init__(
        self, launcher: Launcher, launches: Sequence[Launch], counters: Sequence[Counter]
    ) -> None:
        self._stream, self._status = launcher.stream, launcher.status
        self._counters = counters
        self._launches = launches  # the graph has only addresses: these keep the memory
        self._checks = checks_indices(launches)
        self._prepared = launcher.prepare(launches)  # and these keep any scratch that it made
        self._groups = [it.commands for it in self._prepared]
        commands = [command for group in self._groups for command in group]
        self._graph = CapturedGraph(self._stream.gpu, commands) if commands else None

    def run(self) -> None:
        self._status.unchecked |= self._checks
        if self._graph:
            self._graph.launch(self._stream)
        if self._counters:
            self._count()

    def timed(self) -> list[float]:
        self._status.unchecked |= self._checks
        seconds = self._stream.timed(self._groups)
        self._count()
        return seconds

    def _count(self) -> None:
        # The counters go up before the wait: if a Ctrl-C ends the wait, the GPU still finishes.
        self._advance(1)
        try:
            self._status.raise_fault()
        except BadIndexError:
            self._advance(-1)
            raise

    def _advance(self, by: int) -> None:
        for counter in self._counters:
            counter.cell.value += by
