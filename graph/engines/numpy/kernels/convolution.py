"""A convolution and its gradients, worked out in float64."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy import ndarray as Array

from graph.engines.dtypes import FLOAT64
from graph.engines.windows import window_axes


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


KERNELS = [conv2d, conv2d_dx, conv2d_dw]
