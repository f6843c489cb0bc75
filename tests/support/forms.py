"""Programs and tiles for the tests of the CUDA kernels that are compiled for each form."""

import pytest

from graph.engines.cuda.launches.matmul import TILES
from graph.engines.dtypes import named
from graph.engines.program import ARITIES, MAX_OUTPUTS, Program

EVERY_TILE = [(dtype.name, tile) for dtype, tiles in TILES.items() for tile in tiles]
each_tile = pytest.mark.parametrize(
    ("dtype", "tile"),
    EVERY_TILE,
    ids=[f"{it}-{tile.rows}x{tile.columns}" for it, tile in EVERY_TILE],
)


def use_tile(monkeypatch, dtype, tile):
    monkeypatch.setitem(TILES, named(dtype), (tile,))


def chained(dtype, inputs, formulas, outputs=MAX_OUTPUTS, constants=()):
    """Each step reads the one before, and then the next inputs and constants in turn. The last
    steps are the outputs."""
    given, steps, last, taken = inputs + len(constants), [], 0, 0
    for formula in formulas:
        others = [(taken + n) % given for n in range(1, ARITIES[formula])]
        steps.append((formula, (last, *others)))
        last, taken = given + len(steps) - 1, taken + len(others)
    stored = tuple(range(last, last - outputs, -1))
    return Program(named(dtype), inputs, constants, tuple(steps), stored)
