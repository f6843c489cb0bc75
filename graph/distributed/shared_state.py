"""Arrays that each rank has a copy of, and their broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from graph.core.state import State
from graph.distributed.communicators import Communicator


class Shared(Protocol):
    def layout(self) -> object:
        """Its shape and dtype."""

    def read(self) -> np.ndarray: ...

    def write(self, array: np.ndarray) -> None: ...


class SharedState:
    def __init__(self, state: State) -> None:
        self.state, self.read, self.write = state, state.read, state.write

    def layout(self) -> object:
        return self.state.tensor.spec


def broadcast(comm: Communicator, states: Sequence[Shared]) -> None:
    """Gives every rank the values of rank 0, in one message."""
    arrays = [state.read() for state in states]
    parts = [array.reshape(-1).view(np.uint8) for array in arrays]
    if not any(map(len, parts)):
        return
    message = parts[0] if len(parts) == 1 else np.concatenate(parts)
    comm.broadcast(message)
    received = np.split(message, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    for state, array, part in zip(states, arrays, received) if comm.rank else ():
        state.write(part.view(array.dtype).reshape(array.shape))
