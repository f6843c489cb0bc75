"""Memory that lasts from step to step, and is never a step block."""

from __future__ import annotations

from typing import Any

import numpy as np

from graph.engines import settings
from graph.engines.arrays import aligned_zeros
from graph.engines.base import Engine
from graph.engines.tensor import Shape, Tensor


class State:
    """An array that starts on the host, and moves to the device of whichever engine uses it."""

    __slots__ = ("engine", "moves", "tensor")

    def __init__(self, shape: Shape, dtype: np.dtype, engine: Engine | None = None) -> None:
        self.engine = engine
        """The one that used it last."""
        self.tensor = (
            engine.memory.persistent(shape, dtype)
            if engine
            else Tensor.of(aligned_zeros(shape, dtype))
        )
        self.moves = 0

    @staticmethod
    def of(array: Any, dtype: np.dtype) -> State:
        state = State(array.shape, dtype)
        state.write(array)
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        # Copied field by field, the new tensor would keep the address of the old memory.
        return State.of, (self.read(), self.tensor.dtype)

    @property
    def array(self) -> Any:
        """The memory itself, as a NumPy or a CuPy array."""
        return self.tensor.buffer.array

    def read(self) -> np.ndarray:
        """A copy on the host."""
        return self.engine.memory.download(self.tensor) if self.engine else self.array.copy()

    def write(self, array: Any) -> None:
        if self.engine:
            self.engine.memory.write(self.tensor, array)
        else:
            np.copyto(self.array, array, casting="unsafe")

    def on(self, engine: Engine) -> Tensor:
        if engine is not self.engine:
            if engine.location != (self.engine.location if self.engine else "cpu"):
                moved = engine.memory.persistent(*self.tensor.spec)
                engine.memory.write(moved, self.read())
                self.tensor = moved
                self.moves += 1
                settings.changed()
            self.engine = engine
        return self.tensor
