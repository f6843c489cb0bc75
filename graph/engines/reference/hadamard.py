"""The Walsh-Hadamard transform."""

from collections.abc import Sequence

import numpy as np


def hadamard(
    outs: Sequence[np.ndarray], ins: Sequence[np.ndarray], params: Sequence[float]
) -> None:
    (x,) = ins
    rows, n = x.shape
    for stage in range(n.bit_length() - 1):
        low, high = np.moveaxis(x.reshape(rows, n >> (stage + 1), 2, 1 << stage), 2, 0)
        x = np.stack([low + high, low - high], 2)
    outs[0][...] = x.reshape(rows, n) * params[0]


KERNELS = {"hadamard": hadamard}
