"""Layer norm, RMS norm and batch norm, worked out in float64."""

import numpy as np
from numpy import ndarray as Array

from graph.engines.dtypes import FLOAT64
from graph.engines.numpy.kernels.rows import as_float64, row_sum


def norm(
    y: Array,
    stats: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    center: bool,
) -> None:
    x, n = as_float64(x), x.shape[1]
    mean = row_sum(x) / n if center else np.zeros((len(x), 1))
    rstd = 1 / np.sqrt(row_sum((x - mean) ** 2) / n + eps)
    stats[...] = np.hstack([mean, rstd])
    y[...] = (x - mean) * rstd * (1 if weight is None else weight) + (0 if bias is None else bias)


def norm_grad(
    dx: Array | None,
    dweight: Array | None,
    dbias: Array | None,
    g: Array,
    x: Array,
    weight: Array | None,
    stats: Array,
    addend: Array | None,
    center: bool,
) -> None:
    g, n, mean, rstd = as_float64(g), x.shape[1], stats[:, :1], stats[:, 1:]
    normalized = (as_float64(x) - mean) * rstd
    if dweight is not None:
        dweight[...] = (g * normalized).sum(axis=0)
    if dbias is not None:
        dbias[...] = g.sum(axis=0)
    if dx is not None:
        u = g if weight is None else g * weight
        shift = row_sum(u) / n if center else 0
        own = ((u - shift - normalized * row_sum(u * normalized) / n) * rstd).astype(dx.dtype)
        dx[...] = own if addend is None else own + addend


def batch_stats(mean: Array, variance: Array, x: Array) -> None:
    x = x.astype(FLOAT64)
    mean[...], variance[...] = x.mean(axis=(0, 2)), x.var(axis=(0, 2))


def batch_norm_grad(
    dx: Array | None,
    dweight: Array | None,
    dbias: Array | None,
    g: Array,
    x: Array,
    mean: Array,
    rstd: Array,
    scale: Array,
) -> None:
    g, x = g.astype(FLOAT64), x.astype(FLOAT64)
    mean, rstd, scale = (array.astype(FLOAT64)[:, None] for array in (mean, rstd, scale))
    z = (x - mean) * rstd
    sum_g, sum_gz = g.sum(axis=(0, 2)), (g * z).sum(axis=(0, 2))
    centered = g - (sum_g[:, None] + z * sum_gz[:, None]) / (x.shape[0] * x.shape[2])
    for out, result in (dx, centered * scale), (dweight, sum_gz), (dbias, sum_g):
        if out is not None:
            out[...] = result


KERNELS = [norm, norm_grad, batch_stats, batch_norm_grad]
