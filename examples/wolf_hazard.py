"""The bug that pinarena exists to end: forward, reset, backward.

Both nodes below standardise their input, and need its variance again in backward. One saves it, so
it is pinned and outlives the reset. The other only keeps it in a field, and reads dead memory.
Poison makes that a NaN. Without poison it would be whatever the next allocation wrote there.
"""

from __future__ import annotations

import numpy as np

from arena import Arena
from graph import Builder, Node


class Standardise(Node):
    def forward(self, x: np.ndarray) -> np.ndarray:
        variance = self.empty((), x.dtype)  # a step block, like every intermediate
        variance[...] = x.var()
        self.keep(variance)
        return (x - x.mean()) / np.sqrt(variance)

    def backward(self, grad: np.ndarray, x: np.ndarray) -> tuple[np.ndarray]:
        self.variance_read = float(self.kept())
        deviation = np.sqrt(self.variance_read)
        y = (x - x.mean()) / deviation
        return ((grad - grad.mean() - y * (grad * y).mean()) / deviation,)

    def keep(self, variance: np.ndarray) -> None:
        self.save_for_backward(variance)

    def kept(self) -> np.ndarray:
        return self.saved[0]


class KeepsInAField(Standardise):
    def keep(self, variance: np.ndarray) -> None:
        self.variance = variance  # Python holds the array, but nothing holds its bytes

    def kept(self) -> np.ndarray:
        return self.variance


def variance_after_a_reset(node: Standardise) -> float:
    arena = Arena(poison=True)
    b = Builder(arena)
    g = b.build(b.add(node, b.input("x", requires_grad=True)))
    g.forward(x=np.array([1, 2, 4, 5], "float32"))
    arena.reset(retain=True)
    g.backward(np.array([1, 0, 0, 0], "float32"))
    return node.variance_read


if __name__ == "__main__":
    print("saved for backward: variance", variance_after_a_reset(Standardise()))
    print("kept in a field:    variance", variance_after_a_reset(KeepsInAField()))
