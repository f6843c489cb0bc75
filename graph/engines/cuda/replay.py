"""A compiled plan's launches as a captured CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graph.engines.base import Boundary, Counter
from graph.engines.cuda.driver import CapturedGraph
from graph.engines.cuda.launcher import Launcher, checks_indices
from graph.engines.errors import BadIndexError
from graph.engines.launch import Launch


class GraphReplay:
    """Only a replay with counters, which ends a step, waits for the GPU to report faults."""

    def __init__(
        self,
        launcher: Launcher,
        launches: Sequence[Launch],
        counters: Sequence[Counter],
        boundary: Boundary,
    ) -> None:
        self._memory, self._stream, self._status = launcher.memory, launcher.stream, launcher.status
        self._counters, self._boundary = counters, boundary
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

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        memory, (names, inputs, outputs) = self._memory, self._boundary
        if len(args) + len(kwargs) != len(names):
            return None
        arrays: list[Any] = [*args, *map(kwargs.get, names[len(args) :])]
        for array, tensor in zip(arrays, inputs):
            if not self._takes(array) or (array.shape, array.dtype) != tensor.spec:
                return None
        with self._status.one_pass():
            for array, tensor in zip(arrays, inputs):
                memory.write(tensor, array)
            self.run()
            return tuple([memory.download(output) for output in outputs])

    def _takes(self, array: Any) -> bool:
        device = self._memory.device
        return type(array) is np.ndarray or (device.is_array(array) and not device.refusal(array))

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
