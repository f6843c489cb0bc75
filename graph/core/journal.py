"""The undo log of a node that writes lasting state before its pass is known to succeed."""

from __future__ import annotations

from math import prod

from graph.engines.base import Engine
from graph.engines.dtypes import INT64
from graph.engines.tensor import Tensor, row_major


class Journal:
    """Holds the slice `[:, start : start + length]` of `state` (outer, n, inner) as it was.

    The pass's own launches fill it in, and its commit sets `length` to zero again. So whether there
    is anything to undo is read from memory, however the pass ran and wherever it stopped.
    """

    def __init__(self, engine: Engine, state: Tensor) -> None:
        self._engine, self.state = engine, state
        self.start, self.length = (engine.memory.persistent((), INT64) for _ in range(2))
        self._stores: dict[int, Tensor] = {}

    def rows(self, length: int) -> Tensor:
        """Room for a slice. Plans keep its address, so it is never freed, and lengths up to the
        same power of two share it."""
        outer, n, inner = self.state.shape
        capacity, dtype = min(1 << (length - 1).bit_length(), n), self.state.dtype
        if capacity not in self._stores:
            size = prod((outer, capacity, inner))
            self._stores[capacity] = self._engine.memory.persistent((size,), dtype)
        shape = outer, length, inner
        return Tensor(self._stores[capacity].buffer, 0, shape, row_major(shape), dtype)

    def roll_back(self) -> None:
        memory = self._engine.memory
        if length := int(memory.download(self.length)):
            written = self.state.narrow(1, int(memory.download(self.start)), length)
            memory.write(written, memory.download(self.rows(length)))
            memory.write(self.length, 0)
