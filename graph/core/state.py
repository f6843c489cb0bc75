"""Memory that lasts from step to step, and is never a step block."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from arena.devices import HOST
from graph.engines.base import Engine
from graph.engines.tensor import Shape, Tensor
from graph.engines.watch import Watched, Watcher


class State(Watched):
    """An array that starts on the host, and moves to the device of whichever engine uses it."""

    __slots__ = ("engine", "location", "moves", "tensor")

    def __init__(self, shape: Shape, dtype: np.dtype, engine: Engine | None = None) -> None:
        super().__init__()
        self.engine = engine
        """The engine that used it last."""
        self.tensor = (
            engine.memory.persistent(shape, dtype)
            if engine
            else Tensor.of(HOST.zeros(shape, dtype))
        )
        self.location = engine.location if engine else "cpu"
        self.moves = 0

    @staticmethod
    def of(array: Any, dtype: np.dtype) -> State:
        state = State(array.shape, dtype)
        state.write(array)
        return state

    @staticmethod
    def over(array: Any, engine: Engine | None = None) -> State:
        """One that shares the memory of a contiguous array, on the engine's device or the host."""
        state = State((), array.dtype)
        state._lie_over(array, engine)
        return state

    def move_to(self, array: Any, engine: Engine | None = None) -> None:
        """From now on it shares the memory of this array, as `over` does, and has its values."""
        self.moves += 1
        self.changed()
        self._lie_over(array, engine)

    def _lie_over(self, array: Any, engine: Engine | None) -> None:
        self.tensor, self.engine = Tensor.of(array), engine
        self.location = engine.location if engine else "cpu"

    def __reduce__(self) -> tuple[Any, ...]:
        # Copied field by field, the new tensor would keep the address of the old memory.
        return State.of, (self.on_host(), self.tensor.dtype)

    @property
    def array(self) -> Any:
        """The memory itself, as an array of its device's library."""
        return self.tensor.buffer.array

    def read(self) -> np.ndarray:
        """A copy on the host."""
        return self.engine.memory.download(self.tensor) if self.engine else self.array.copy()

    def on_host(self) -> np.ndarray:
        """The memory itself if it is on the host, and otherwise a copy."""
        return self.array if isinstance(self.array, np.ndarray) else self.read()

    def write(self, array: Any) -> None:
        if self.engine and self.location != "cpu":
            self.engine.memory.write(self.tensor, array)
        else:
            self.tensor.buffer.array[...] = array

    def on(self, engine: Engine) -> Tensor:
        if engine is not self.engine:
            if engine.location != self.location:
                moved = engine.memory.persistent(*self.tensor.spec)
                engine.memory.write(moved, self.read())
                self.moves += 1
                self.changed()
                self.tensor, self.location = moved, engine.location
            self.engine = engine
        return self.tensor


class StateWatcher(Watcher):
    """Watches states, which may move, and whose parameters may be frozen or unfrozen."""

    def __init__(self, states: Iterable[State], others: Iterable[Watched] = ()) -> None:
        self._states = list(states)
        super().__init__([*self._states, *others])

    def place(self, engine: Engine) -> None:
        for state in self._states:
            state.on(engine)

    def moves(self) -> int:
        """How often its states have moved. A plan that was made at another count is out of date."""
        return sum(state.moves for state in self._states)
