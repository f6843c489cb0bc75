"""Convolution and pooling."""

from __future__ import annotations

from math import prod
from typing import Any

from graph.engines.cuda.launches.programs import tiling
from graph.engines.cuda.lowering import CONSTANTS, Lowering, ceil_div
from graph.engines.errors import GraphError
from graph.engines.tensor import Tensor
from graph.engines.windows import window_axes

_TILES = (64, 32)


def _pixels(t: Tensor) -> int:
    return t.shape[0] * prod(t.shape[2:])


def _convolution(
    x: Tensor, weight: Tensor, y: Tensor, groups: int, **window: int
) -> tuple[Any, ...]:
    if max(_pixels(x), _pixels(y), weight.size) >= 2**31:
        raise GraphError("on a GPU a convolution has fewer than 2**31 pixels and weights")
    axes = [
        (x.shape[a], y.shape[a], weight.shape[a], *axis)
        for a, axis in enumerate(window_axes(**window), -2)
    ]
    return *axes, x.shape[0], groups, weight.shape[1], weight.shape[0] // groups


def conv2d(
    to: Lowering,
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    **window: int,
) -> None:
    size, tiles = tiling(to, groups, y.shape[1] // groups, _pixels(y), _TILES)
    problem = _convolution(x, weight, y, groups, **window)
    to.blocks("conv.conv2d", y.dtype, tiles, problem, size, y, x, weight, bias)


def conv2d_dx(
    to: Lowering, dx: Tensor, g: Tensor, weight: Tensor, groups: int, **window: int
) -> None:
    axes = [(n, axis.stride) for n, axis in zip(dx.shape[2:], window_axes(**window))]
    phases, pixels = prod(map(min, axes)), dx.shape[0] * prod(ceil_div(*axis) for axis in axes)
    size, tiles = tiling(to, phases * groups, weight.shape[1], pixels, _TILES)
    problem = _convolution(dx, weight, g, groups, **window)
    to.blocks("conv.conv2d_dx", g.dtype, tiles, problem, size, dx, g, weight)


def conv2d_dw(
    to: Lowering, dweight: Tensor, g: Tensor, x: Tensor, groups: int, **window: int
) -> None:
    # At least pk_conv_splits of conv_order.h. The kernels leave the others unused.
    fit = CONSTANTS["CONV_SPLIT_BYTES"] // dweight.nbytes
    splits = max(min(CONSTANTS["CONV_MAX_SPLITS"], fit, g.shape[0] * g.shape[2]), 1)
    partials = dweight if splits == 1 else to.scratch((splits, dweight.size), g.dtype)
    rows, columns = dweight.shape[0] // groups, prod(dweight.shape[1:])
    size, tiles = tiling(to, splits * groups, rows, columns, _TILES)
    problem = _convolution(x, dweight, g, groups, **window)
    to.blocks("conv.conv2d_dw", g.dtype, tiles, problem, size, partials, g, x)
    if splits > 1:
        to.threads("conv.add_splits", g.dtype, dweight.size, problem, dweight, partials)


def _pooling(
    x: Tensor, y: Tensor, kind: int, size_h: int, size_w: int, divisor: int, **window: int
) -> tuple[Any, ...]:
    vertical, horizontal = window_axes(**window)
    down = x.shape[1], y.shape[1], size_h, *vertical
    across = x.shape[2], y.shape[2], size_w, *horizontal
    return down, across, x.shape[0], kind, divisor


def pool2d(to: Lowering, y: Tensor, x: Tensor, **window: int) -> None:
    to.threads("pool.pool2d", y.dtype, y.size, _pooling(x, y, **window), y, x)


def pool2d_grad(to: Lowering, dx: Tensor, g: Tensor, x: Tensor | None, **window: int) -> None:
    to.threads("pool.pool2d_grad", g.dtype, dx.size, _pooling(dx, g, **window), dx, g, x)


LOWERINGS = [conv2d, conv2d_dx, conv2d_dw, pool2d, pool2d_grad]
