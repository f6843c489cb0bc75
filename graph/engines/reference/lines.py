"""Prefix scans and sorts along the middle axis of (outer, n, inner)."""

import numpy as np
from numpy import ndarray as Array

from graph.engines.dtypes import is_float
from graph.engines.modes import CumulateKind


def cumulate(out: Array, x: Array, weights: Array | None, kind: int, reverse: bool) -> None:
    step = -1 if reverse else 1
    totals: Array = x[:, ::step].astype(np.float64 if is_float(x.dtype) else np.int64)
    if weights is None:
        totals = (np.cumprod if kind == CumulateKind.PRODUCT else np.cumsum)(totals, 1)
    else:
        for j in range(weights.shape[1]):
            totals[:, j + 1] += weights[:, ::step][:, j] * totals[:, j]
    out[:, ::step] = totals


def sort(indices: Array, x: Array, descending: bool, nan_first: bool) -> None:
    if descending:
        x = -x if is_float(x.dtype) else ~x  # the lowest int64 has no negative
    indices[...] = np.lexsort((x, np.isnan(x) != nan_first), 1)[:, : indices.shape[1]]


KERNELS = [cumulate, sort]
