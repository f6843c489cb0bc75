"""Convolution, pooling and batch norm, worked out in float64."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from graph.engines.tensor import FLOAT64

Arrays = Sequence[Any]
_MAX, _DIVISOR, _INSIDE, _PADDED, _ADAPTIVE = range(5)


def _grouped(array: np.ndarray, axis: int, groups: int) -> np.ndarray:
    """With the channel axis split in two: (groups, channels of a group)."""
    before, channels, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    return array.astype(FLOAT64).reshape(*before, groups, channels // groups, *after)


def _taps(
    x: np.ndarray, weight: np.ndarray, y: np.ndarray, params: Sequence[int]
) -> Iterator[tuple[Any, ...]]:
    """For each place in the kernel, indices: of it, of the part of x it meets, of the part of y."""
    axes = []
    for axis, (stride, before, dilation) in enumerate((params[0:6:2], params[1:6:2]), -2):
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


def _conv2d(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    groups, bias = params[6], ins[2]
    x, weight = _grouped(ins[0], 1, groups), _grouped(ins[1], 0, groups)
    y = _grouped(np.zeros(outs[0].shape), 1, groups)
    for tap, of_x, of_y in _taps(x, weight, y, params):
        y[of_y] += np.einsum("goc,ngcij->ngoij", weight[tap], x[of_x])
    outs[0][...] = y.reshape(outs[0].shape) + (0 if bias is None else bias[:, None, None])


def _conv2d_dx(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    groups = params[6]
    g, weight = _grouped(ins[0], 1, groups), _grouped(ins[1], 0, groups)
    dx = _grouped(np.zeros(outs[0].shape), 1, groups)
    for tap, of_x, of_y in _taps(dx, weight, g, params):
        dx[of_x] += np.einsum("goc,ngoij->ngcij", weight[tap], g[of_y])
    outs[0][...] = dx.reshape(outs[0].shape)


def _conv2d_dw(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    groups = params[6]
    g, x = _grouped(ins[0], 1, groups), _grouped(ins[1], 1, groups)
    dweight = _grouped(np.zeros(outs[0].shape), 0, groups)
    for tap, of_x, of_y in _taps(x, dweight, g, params):
        dweight[tap] = np.einsum("ngoij,ngcij->goc", g[of_y], x[of_x])
    outs[0][...] = dweight.reshape(outs[0].shape)


def _spans(kind: int, length: int, count: int, window: Sequence[int]) -> list[tuple[Any, int]]:
    """Along one axis, each window's places inside x, and the number that its mean counts."""
    size, stride, before, dilation = window
    spans = []
    for i in range(count):
        if kind == _ADAPTIVE:
            at = np.arange(i * length // count, -(-(i + 1) * length // count))
        else:
            at = i * stride - before + np.arange(size) * dilation
        inside = at[(at >= 0) & (at < length)]
        spans.append(
            (inside, int((at < length + before).sum()) if kind == _PADDED else len(inside))
        )
    return spans


def _windows(x: np.ndarray, y: np.ndarray, params: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Each window: its place in y, its places in a flattened plane of x, and its mean's divisor."""
    kind, (_, height, width) = params[0], x.shape
    down = _spans(kind, height, y.shape[1], params[1:9:2])
    across = _spans(kind, width, y.shape[2], params[2:9:2])
    for (i, (rows, tall)), (j, (columns, wide)) in product(enumerate(down), enumerate(across)):
        places = (rows[:, None] * width + columns).ravel()
        yield (..., i, j), places, params[9] if kind == _DIVISOR else tall * wide


def _flat(x: np.ndarray) -> np.ndarray:
    return x.astype(FLOAT64).reshape(x.shape[0], x.shape[1] * x.shape[2])


def _pool2d(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    y, x = outs[0], _flat(ins[0])
    for at, places, divisor in _windows(ins[0], y, params):
        if params[0] == _MAX:
            y[at] = x[:, places].max(axis=1, initial=-np.inf)
        else:
            y[at] = x[:, places].cumsum(axis=1)[:, -1] / divisor  # in order, whatever the batch


def _pool2d_grad(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    g, x = ins[0].astype(FLOAT64), None if ins[1] is None else _flat(ins[1])
    dx = _flat(np.zeros(outs[0].shape))
    for at, places, divisor in _windows(outs[0], g, params):
        if x is None:
            dx[:, places] += g[at][:, None] / divisor
        elif places.size:
            nans = np.isnan(x[:, places])
            last_nan = places.size - 1 - nans[:, ::-1].argmax(axis=1)
            chosen = np.where(nans.any(axis=1), last_nan, x[:, places].argmax(axis=1))
            dx[np.arange(len(dx)), places[chosen]] += g[at]
    outs[0][...] = dx.reshape(outs[0].shape)


def _batch_stats(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    x = ins[0].astype(FLOAT64)
    outs[0][...], outs[1][...] = x.mean(axis=(0, 2)), x.var(axis=(0, 2))


def _batch_norm_grad(outs: Arrays, ins: Arrays, params: Sequence[int]) -> None:
    g, x = (array.astype(FLOAT64) for array in ins[:2])
    mean, rstd, scale = (array.astype(FLOAT64)[:, None] for array in ins[2:])
    z = (x - mean) * rstd
    dbias, dweight = g.sum(axis=(0, 2)), (g * z).sum(axis=(0, 2))
    dx = (g - (dbias[:, None] + z * dweight[:, None]) / (x.shape[0] * x.shape[2])) * scale
    for out, result in zip(outs, (dx, dweight, dbias)):
        if out is not None:
            out[...] = result


KERNELS = {
    "conv2d": _conv2d,
    "conv2d_dx": _conv2d_dx,
    "conv2d_dw": _conv2d_dw,
    "pool2d": _pool2d,
    "pool2d_grad": _pool2d_grad,
    "batch_stats": _batch_stats,
    "batch_norm_grad": _batch_norm_grad,
}
