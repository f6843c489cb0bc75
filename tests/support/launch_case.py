"""One launch of a kernel, and what makes its operands."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Case:
    """Operands are NumPy arrays, or views of them. One array may stand in two places."""

    kernel: str
    outs: list
    ins: list
    params: tuple = ()
    private: list = field(default_factory=list)
    """Outs whose contents may differ from engine to engine."""
    then: "Case | None" = None


class Maker:
    def __init__(self, dtype):
        self.dtype, self.rng = np.dtype(dtype), np.random.default_rng(0)

    def normal(self, *shape):
        return np.array(self.rng.standard_normal(shape), self.dtype)

    def blank(self, *shape):
        return np.full(shape, np.nan, self.dtype)

    def integers(self, low, high, *shape):
        return np.array(self.rng.integers(low, high, shape))
