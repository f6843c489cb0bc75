"""Elementwise programs."""

from collections.abc import Sequence

import numpy as np

from graph.engines.dtypes import FLOAT64, INT64, is_float, widened
from graph.engines.numpy.formulas import FORMULAS, INTEGER_FORMULAS
from graph.engines.program import Program


def _converted(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy in that dtype. In int64, NaN becomes zero and a value out of range saturates."""
    if dtype != INT64 or not is_float(x.dtype):
        return x.astype(dtype)
    x = x.astype(widened(x.dtype))
    limits = np.iinfo(INT64)
    inside = np.where(np.abs(x) < 2.0**63, x, 0).astype(INT64)
    return np.select([x >= 2.0**63, x <= -(2.0**63)], [limits.max, limits.min], inside)


def map_(outs: Sequence[np.ndarray], ins: Sequence[np.ndarray], program: Program) -> None:
    """Each float step is worked out in float64, then rounded to the program's type."""
    dtype = program.dtype
    formulas, wide = (INTEGER_FORMULAS, INT64) if dtype == INT64 else (FORMULAS, FLOAT64)
    with np.errstate(all="ignore"):
        registers = [_converted(x, dtype) for x in ins]
        registers += [np.array(c, wide).astype(dtype) for c in program.constants]
        for formula, args in program.steps:
            # Whole, dense operands keep NumPy to one code path, whose bits ignore the layout.
            shape = np.broadcast_shapes(*(registers[r].shape for r in args))
            operands = [np.broadcast_to(registers[r], shape).astype(wide).ravel() for r in args]
            registers.append(formulas[formula](*operands).astype(dtype).reshape(shape))
        for out, register in zip(outs, program.outputs):
            out[...] = _converted(registers[register], out.dtype)


KERNELS = [map_]
