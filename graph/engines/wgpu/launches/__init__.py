"""Each module lists in `LOWERINGS` functions that add a kernel's grids to a `Lowering`. They take
that, and then the launch's arguments by their names in the kernel table."""

from graph.engines.kernels import implementations

LOWERINGS = implementations(__name__, "LOWERINGS")
"""Functions `(lowering, outs, ins, params)`, which check the launch first."""
