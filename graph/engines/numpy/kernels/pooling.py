"""Pooling, worked out in float64."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy import ndarray as Array

from graph.engines.dtypes import FLOAT64
from graph.engines.modes import PoolKind
from graph.engines.windows import WindowAxis, window_axes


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


KERNELS = [pool2d, pool2d_grad]
