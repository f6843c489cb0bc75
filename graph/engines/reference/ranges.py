"""Integer ranges."""

from collections.abc import Sequence

import numpy as np


def arange(outs: Sequence[np.ndarray], ins: Sequence[np.ndarray], params: Sequence[int]) -> None:
    start, step = params
    outs[0][...] = start + step * np.arange(outs[0].size)


KERNELS = {"arange": arange}
