"""For each kernel of the table, a function `(lowering, outs, ins, params)` that adds its grids."""

from collections.abc import Callable

from graph.engines.cuda.launches import attention, images, indexing, programs, rows, updates

LOWERINGS: dict[str, Callable[..., None]] = {}
for _module in (attention, images, indexing, programs, rows, updates):
    LOWERINGS.update(_module.LOWERINGS)
