"""The Walsh-Hadamard transform."""

import numpy as np
from numpy import ndarray as Array


def hadamard(y: Array, x: Array, scale: float) -> None:
    rows, n = x.shape
    for stage in range(n.bit_length() - 1):
        low, high = np.moveaxis(x.reshape(rows, n >> (stage + 1), 2, 1 << stage), 2, 0)
        x = np.stack([low + high, low - high], 2)
    y[...] = x.reshape(rows, n) * scale


KERNELS = [hadamard]
