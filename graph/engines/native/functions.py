"""Our own elementary functions, for numbers that Python works out. Those of `math` and NumPy have
last bits that differ from one machine to another."""

from __future__ import annotations

import numpy as np

from graph.engines import _kernels
from graph.engines.kernels import KERNELS
from graph.engines.program import single
from graph.engines.tensor import Owned, Tensor


def evaluate(formula: str, *operands: np.ndarray) -> np.ndarray:
    """A formula of formulas.h, on C-contiguous arrays of one shape and one float dtype."""
    out = np.empty(operands[0].shape, operands[0].dtype)
    ins, program = [*map(Tensor.of, operands)], single(formula, out.dtype, (None,) * len(operands))
    _kernels.launch(KERNELS["map"].id, [Tensor.of(out)], ins, [program], 1, _scratch, None)
    return out


def evaluate_number(formula: str, *numbers: float) -> float:
    return float(evaluate(formula, *[np.array(float(it)) for it in numbers]))


def _scratch(nbytes: int, label: object) -> Owned:
    memory = np.empty(nbytes + 64, np.uint8)
    return Owned(memory[-memory.ctypes.data % 64 :])
