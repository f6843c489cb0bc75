"""Convolution, pooling and batch norm."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from graph.engines.cuda.launches.programs import tiling
from graph.engines.cuda.launches.rows import CHUNK, Tensors, reduce, sum_rows
from graph.engines.cuda.lowering import WARP, Lowering, ceil_div
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Tensor, row_major

_TILES = (64, 32)
_MOST_PARTIALS = 1 << 22  # elements of scratch for a weight's gradient, unless it is itself larger


def _as(t: Tensor, *shape: int) -> Tensor:
    return Tensor(t.buffer, t.offset, shape, row_major(shape), t.dtype)


def _pixels(t: Tensor) -> int:
    return t.shape[0] * prod(t.shape[2:])


def _convolution(x: Tensor, weight: Tensor, y: Tensor, params: Sequence[int]) -> tuple[Any, ...]:
    if max(_pixels(x), _pixels(y), weight.size) >= 2**31:
        raise GraphError("on a GPU a convolution has fewer than 2**31 pixels and weights")
    axes = [(x.shape[a], y.shape[a], weight.shape[a], *params[a - 2 : 6 : 2]) for a in (2, 3)]
    groups = params[6]
    return *axes, x.shape[0], groups, weight.shape[1], weight.shape[0] // groups


def conv2d(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (y,), (x, weight, _), groups = outs, ins, params[6]
    size, tiles = tiling(to, groups, y.shape[1] // groups, _pixels(y), _TILES)
    to.blocks("conv.conv2d", y.dtype, tiles, _convolution(x, weight, y, params), size, y, *ins)


def conv2d_dx(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (dx,), (g, weight) = outs, ins
    size, tiles = tiling(to, params[6], weight.shape[1], _pixels(dx), _TILES)
    to.blocks("conv.conv2d_dx", g.dtype, tiles, _convolution(dx, weight, g, params), size, dx, *ins)


def conv2d_dw(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (dw,), (g, x), groups = outs, ins, params[6]
    # Few weights make few tiles, so the pixels are split too: by the shapes alone, not by the GPU.
    chunks = max(min(ceil_div(_pixels(g), CHUNK), _MOST_PARTIALS // dw.size), 1)
    partials = dw if chunks == 1 else to.scratch((chunks, dw.size), dw.dtype)
    size, tiles = tiling(to, chunks * groups, dw.shape[0] // groups, prod(dw.shape[1:]), _TILES)
    arguments = _convolution(x, dw, g, params), size, partials, g, x, ceil_div(_pixels(g), chunks)
    to.blocks("conv.conv2d_dw", dw.dtype, tiles, *arguments)
    if chunks > 1:
        sum_rows(to, dw, partials)


def _pooling(inputs: Shape, outputs: Shape, params: Sequence[int]) -> tuple[Any, ...]:
    axes = [(inputs[a], outputs[a], *params[a:9:2]) for a in (1, 2)]
    return *axes, inputs[0], params[0], params[9]


def pool2d(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (y,), (x,) = outs, ins
    to.threads("pool.pool2d", y.dtype, y.size, _pooling(x.shape, y.shape, params), y, x)


def pool2d_grad(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (dx,), (g, x) = outs, ins
    to.threads("pool.pool2d_grad", g.dtype, dx.size, _pooling(dx.shape, g.shape, params), dx, g, x)


def _channel_sums(to: Lowering, out: Tensor, x: Tensor, divisor: int = 1) -> None:
    outer, channels, inner = x.shape
    if outer != 1:
        columns = to.scratch((1, channels, inner), x.dtype)
        sum_rows(to, columns, _as(x, outer, channels * inner))
        x = columns
    reduce(to, (out,), (_as(x, channels, inner, 1),), (0, divisor))


def _products(
    to: Lowering, g: Tensor | None, x: Tensor, mean: Tensor, rstd: Tensor | None
) -> Tensor:
    outer, channels, inner = x.shape
    partials = to.scratch((ceil_div(outer, CHUNK), channels, inner), x.dtype)
    blocks = partials.shape[0] * ceil_div(channels * inner, WARP)
    to.blocks("batch_norm.batch_products", x.dtype, blocks, partials, g, x, mean, rstd, *x.shape)
    return partials


def batch_stats(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (mean, variance), (x,) = outs, ins
    _channel_sums(to, mean, x, _pixels(x))
    _channel_sums(to, variance, _products(to, None, x, mean, None), _pixels(x))


def batch_norm_grad(to: Lowering, outs: Tensors, ins: Tensors, params: Sequence[int]) -> None:
    (dx, dweight, dbias), (g, x, mean, rstd, _) = outs, ins
    if dx or dweight:
        dweight = dweight or to.scratch(*mean.spec)
        _channel_sums(to, dweight, _products(to, g, x, mean, rstd))
    if dx or dbias:
        dbias = dbias or to.scratch(*mean.spec)
        _channel_sums(to, dbias, g)
    if dx:
        arguments = dx, dweight, dbias, *ins, *x.shape
        to.threads("batch_norm.batch_norm_grad", x.dtype, x.size, *arguments)


LOWERINGS = {
    "conv2d": conv2d,
    "conv2d_dx": conv2d_dx,
    "conv2d_dw": conv2d_dw,
    "pool2d": pool2d,
    "pool2d_grad": pool2d_grad,
    "batch_stats": batch_stats,
    "batch_norm_grad": batch_norm_grad,
}
