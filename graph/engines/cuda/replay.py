"""A compiled plan's launches as a captured CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graph.engines.base import Boundary, Counter
from graph.engines.cuda.driver import CapturedGraph
from graph.engines.errors import BadIndexError
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch

if TYPE_CHECKING:
    from graph.engines.cuda.engine import CudaEngine


class GraphReplay:
    """Only the replay that ends a step has counters. One before a custom node does not wait."""

    def __init__(
        self,
        engine: CudaEngine,
        launches: Sequence[Launch],
        counters: Sequence[Counter],
        boundary: Boundary,
    ) -> None:
        self._engine, self._counters, self._boundary = engine, counters, boundary
        self._launches = launches  # the graph has only addresses: these keep the memory
        self._checks = any(KERNELS[launch.kernel].checks for launch in launches)
        self._groups = [ready.commands for ready in engine.prepare(launches)]
        commands = [command for group in self._groups for command in group]
        self._graph = CapturedGraph(engine.stream.device, commands) if commands else None

    def run(self) -> None:
        self._engine.unchecked |= self._checks
        if self._graph:
            self._graph.launch(self._engine.stream)
        if self._counters:
            self._count()

    def timed(self) -> list[float]:
        self._engine.unchecked |= self._checks
        seconds = self._engine.stream.timed(self._groups)
        self._count()
        return seconds

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        engine, (names, inputs, outputs) = self._engine, self._boundary
        if len(args) + len(kwargs) != len(names):
            return None
        arrays: list[Any] = [*args, *map(kwargs.get, names[len(args) :])]
        for array, tensor in zip(arrays, inputs):
            known = type(array) is np.ndarray or engine.takes(array)
            if not known or (array.shape, array.dtype) != tensor.spec:
                return None
        with engine.one_pass():
            for array, tensor in zip(arrays, inputs):
                engine.memory.write(tensor, array)
            self.run()
            return tuple([engine.memory.download(output) for output in outputs])

    def _count(self) -> None:
        # Before the wait, because the GPU goes on to finish a step whose wait is interrupted.
        self._advance(1)
        try:
            self._engine.raise_fault()
        except BadIndexError:
            self._advance(-1)
            raise

    def _advance(self, by: int) -> None:
        for counter in self._counters:
            counter.cell.value += by
