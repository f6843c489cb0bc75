"""An arena with more and more blocks."""

import numpy as np

from arena import Arena
from tenfold import Cases, Run


def churn(arena: Arena, count: int) -> Run:
    """Fills the arena, frees a random half, fills the holes, and resets under pins."""
    rng = np.random.default_rng(0)
    sizes, order = rng.integers(1, 4096, count).tolist(), rng.permutation(count).tolist()

    def run() -> None:
        blocks = [arena.alloc(size) for size in sizes]
        for index in order[::2]:
            arena.free(blocks[index])
        pins = [arena.hold(arena.alloc(size)) for size in sizes[::2]]
        arena.reset()
        del pins
        arena.reset()

    return run


def reporting(arena: Arena, count: int) -> Run:
    for index in range(count):
        arena.pin(arena.alloc(64, f"label {index % 100}"))
    return arena.report


CASES: Cases = {
    "allocate, free, pin, reset": (churn, 2000, "blocks"),
    "report": (reporting, 2000, "blocks"),
}
