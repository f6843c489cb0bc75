"""What the kernels along rows share. They compute in float64 and round once, on the way out."""

import numpy as np
from numpy import ndarray as Array


def as_float64(x: Array) -> Array:
    return x.astype(np.float64, order="C")


def row_sum(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True)


def row_max(x: Array) -> Array:
    return x.max(axis=-1, keepdims=True, initial=-np.inf)
