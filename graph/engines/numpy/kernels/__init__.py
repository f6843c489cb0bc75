"""The kernels again in plain NumPy, sharing no code with the C and CUDA ones.

Each module lists in `KERNELS` functions that take a launch's arguments by their names in the
kernel table, with arrays for tensors. A bad index is `IndexError(value, limit)`.
"""

from graph.engines.kernels import KERNELS as _TABLE
from graph.engines.kernels import implementations
from graph.engines.numpy.narrow import with_narrow_operands

_WIDE = implementations(__name__, "KERNELS")
KERNELS = {name: with_narrow_operands(_TABLE[name], run) for name, run in _WIDE.items()}
"""Functions `(outs, ins, params)`, which check the launch first."""
