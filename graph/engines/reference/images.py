"""Convolution, pooling and batch norm, worked out in float64."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy import ndarray as Array

from graph.engines.dtypes import FLOAT64
from graph.engines.modes import PoolKind
from graph.engines.windows import WindowAxis, window_axes


def _grouped(array: Array, axis: int, groups: int) -> Array:
    """With the channel axis split in two: (groups, channels of a group)."""
    before, channels, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    return array.astype(FLOAT64).reshape(*before, groups, channels // groups, *after)


def _taps(x: Array, weight: Array, y: Array, **window: int) -> Iterator[tuple[Any, ...]]:
    """For each position in the filter, three indices: into the weight, into x and into y."""
    axes = []
    for axis, (stride, before, dilation) in enumerate(window_axes(**window), -2):
        taps = []
        for tap in range(weight.shape[axis]):
            at = np.arange(y.shape[axis]) * stride + tap * dilation - before
            (inside,) = np.nonzero((at >= 0) & (at < x.shape[axis]))
            if inside.size:
                first, last = inside[0], inside[-1]
                taps.append((tap, slice(at[first], at[last] + 1, stride), slice(first, last + 1)))
        axes.append(taps)
    for down, across in product(*axes):
        yield tuple((..., row, column) for row, column in zip(down, across))


def conv2d(
    y: Array, x: Array, weight: Array, bias: Array | None, groups: int, **window: int
) -> None:
    x, weight = _grouped(x, 1, groups), _grouped(weight, 0, groups)
    total = _grouped(np.zeros(y.shape), 1, groups)
    for tap, of_x, of_y in _taps(x, weight, y, **window):
        total[of_y] += np.einsum("goc,ngcij->ngoij", weight[tap], x[of_x])
    y[...] = total.reshape(y.shape) + (0 if bias is None else bias[:, None, None])


def conv2d_dx(dx: Array, g: Array, weight: Array, groups: int, **window: int) -> None:
    g, weight = _grouped(g, 1, groups), _grouped(weight, 0, groups)
    total = _grouped(np.zeros(dx.shape), 1, groups)
    for tap, of_x, of_y in _taps(dx, weight, g, **window):
        total[of_x] += np.einsum("goc,ngoij->ngcij", weight[tap], g[of_y])
    dx[...] = total.reshape(dx.shape)


def conv2d_dw(dweight: Array, g: Array, x: Array, groups: int, **window: int) -> None:
    g, x = _grouped(g, 1, groups), _grouped(x, 1, groups)
    total = _grouped(np.zeros(dweight.shape), 0, groups)
    for tap, of_x, of_y in _taps(x, dweight, g, **window):
        total[tap] = np.einsum("ngoij,ngcij->goc", g[of_y], x[of_x])
    dweight[...] = total.reshape(dweight.shape)


def _spans(
    kind: int, length: int, count: int, size: int, axis: WindowAxis
) -> list[tuple[Any, int]]:
    """Along one axis, each window's positions inside x, and the number that its mean counts."""
    spans = []
    for i in range(count):
        if kind == PoolKind.ADAPTIVE:
            at = np.arange(i * length // count, -(-(i + 1) * length // count))
        else:
            at = i * axis.stride - axis.padding + np.arange(size) * axis.dilation
        inside = at[(at >= 0) & (at < length)]
        with_padding = int((at < length + axis.padding).sum())
        spans.append((inside, with_padding if kind == PoolKind.PADDED else len(inside)))
    return spans


def _windows(
    x: Array, y: Array, kind: int, size_h: int, size_w: int, divisor: int, **window: int
) -> Iterator[tuple[Any, ...]]:
    """Each window: its place in y, its places in a flattened plane of x, and its mean's divisor."""
    (_, height, width), (vertical, horizontal) = x.shape, window_axes(**window)
    down = _spans(kind, height, y.shape[1], size_h, vertical)
    across = _spans(kind, width, y.shape[2], size_w, horizontal)
    for (i, (rows, tall)), (j, (columns, wide)) in product(enumerate(down), enumerate(across)):
        places = (rows[:, None] * width + columns).ravel()
        yield (..., i, j), places, divisor if kind == PoolKind.DIVISOR else tall * wide


def _flat(x: Array) -> Array:
    return x.astype(FLOAT64).reshape(x.shape[0], x.shape[1] * x.shape[2])


def pool2d(y: Array, x: Array, kind: int, **window: int) -> None:
    flat = _flat(x)
    for at, places, divisor in _windows(x, y, kind, **window):
        if kind == PoolKind.MAX:
            y[at] = flat[:, places].max(axis=1, initial=-np.inf)
        else:
            y[at] = flat[:, places].cumsum(axis=1)[:, -1] / divisor  # in order, whatever the batch


def pool2d_grad(dx: Array, g: Array, x: Array | None, **window: int) -> None:
    g, x = g.astype(FLOAT64), None if x is None else _flat(x)
    total = _flat(np.zeros(dx.shape))
    for at, places, divisor in _windows(dx, g, **window):
        if x is None:
            total[:, places] += g[at][:, None] / divisor
        elif places.size:
            nans = np.isnan(x[:, places])
            last_nan = places.size - 1 - nans[:, ::-1].argmax(axis=1)
            chosen = np.where(nans.any(axis=1), last_nan, x[:, places].argmax(axis=1))
            total[np.arange(len(total)), places[chosen]] += g[at]
    dx[...] = total.reshape(dx.shape)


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


KERNELS = [conv2d, conv2d_dx, conv2d_dw, pool2d, pool2d_grad, batch_stats, batch_norm_grad]
