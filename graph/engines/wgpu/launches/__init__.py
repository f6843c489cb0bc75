"""For each kernel, a function that adds its grids to a `Lowering`. It takes that, and then the
launch's arguments by their names in the kernel table."""

from graph.engines.kernels import by_position
from graph.engines.wgpu.launches import (
    attention,
    indexing,
    lines,
    matmul,
    norms,
    programs,
    random,
    softmax,
    updates,
)

_MODULES = attention, indexing, lines, matmul, norms, programs, random, softmax, updates

LOWERINGS = by_position(function for module in _MODULES for function in module.LOWERINGS)
"""Functions `(lowering, outs, ins, params)`, which check the launch first."""
