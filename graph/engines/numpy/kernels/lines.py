"""Reductions, prefix scans and sorts along the middle axis of (outer, n, inner)."""

import numpy as np
from numpy import ndarray as Array

from graph.engines.dtypes import INT64, is_float
from graph.engines.modes import CumulateKind, ReduceKind
from graph.engines.numpy.kernels.rows import as_float64, row_max, row_sum

_UFUNCS = {ReduceKind.SUM: np.add, ReduceKind.MAX: np.maximum, ReduceKind.MIN: np.minimum}


def reduce(out: Array, x: Array, kind: int, divisor: float) -> None:
    if x.dtype == INT64:
        out[...] = _UFUNCS[kind].reduce(x, axis=1)
        return
    x = as_float64(x.transpose(0, 2, 1))
    if kind == ReduceKind.SUM:
        result = row_sum(x) / divisor
    else:
        result = row_max(x) if kind == ReduceKind.MAX else -row_max(-x)
    out[...] = result[..., 0]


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


KERNELS = [reduce, cumulate, sort]
