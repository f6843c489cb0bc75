"""A convolution and its gradients. The tuples here fill the structs of conv.cuh, which says how
all three are one kind of product."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

from graph.engines.cuda.lowering import CONSTANTS, THREADS, WARP, Lowering
from graph.engines.errors import GraphError
from graph.engines.gpu.lowering import ceil_div
from graph.engines.tensor import Tensor
from graph.engines.windows import window_axes

# The (rows, columns) of the tiles in conv.cu and conv_dw.cu. With 64-bit offsets there is only one.
SWEEP_TILES = (64, 64), (32, 128), (16, 256), (32, 32), (16, 64)
WEIGHT_TILES = (64, 64), (32, 32), (16, 64)
LARGE_LAYER_TILE = 32, 32
LARGE_OFFSET = 2**31  # a layer whose offsets reach this needs 64 bits for them
# With so few rows in a group a tile is mostly empty, and a thread for each result does less work.
_FEW_ROWS = 3
_PHASES = CONSTANTS["CONV_PHASES"]


class Range(NamedTuple):
    length: int
    dense_first: int
    dense_step: int
    first: int
    step: int


class Phase(NamedTuple):
    pixels: Range
    taps: Range


_PHASE_BYTES = struct.calcsize("q") * len(Phase._fields) * len(Range._fields)


class Axis(NamedTuple):
    """Output i meets input i * stride + tap * dilation - padding. The pitches are the distances of
    neighbours along this axis in x, y and the weight."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int
    x_pitch: int
    y_pitch: int
    tap_pitch: int

    def forward(self) -> Phase:
        pixels = Range(self.outputs, 0, self.y_pitch, -self.padding, self.stride)
        return Phase(pixels, Range(self.taps, 0, self.tap_pitch, 0, self.dilation))

    def backward(self, phase: int) -> Phase:
        """The inputs phase + i * stride, and the taps that meet them."""
        common, reach = gcd(self.stride, self.dilation), phase + self.padding
        tap_step, tap = self.stride // common, self.taps
        if reach % common == 0:  # the first tap that leaves a multiple of the stride
            tap = min(reach // common * pow(self.dilation // common, -1, tap_step) % tap_step, tap)
        inputs, taps = ceil_div(self.inputs - phase, self.stride), self.taps - tap
        output = (reach - tap * self.dilation) // self.stride
        x_offsets = phase * self.x_pitch, self.stride * self.x_pitch
        tap_offsets = tap * self.tap_pitch, tap_step * self.tap_pitch
        return Phase(
            Range(inputs, *x_offsets, output, 1),
            Range(ceil_div(taps, tap_step), *tap_offsets, 0, -self.dilation // common),
        )

    def extent(self) -> int:
        """No position along the axis, inside the planes or not, is farther than this from zero."""
        return self.inputs + self.padding + self.outputs * self.stride + self.taps * self.dilation


class Layer:
    """The sizes of a convolution. `ins` and `outs` are the channels of one group."""

    def __init__(self, x: Tensor, weight: Tensor, y: Tensor, groups: int, **window: int) -> None:
        self.batch, self.groups = x.shape[0], groups
        self.ins, self.outs = weight.shape[1], weight.shape[0] // groups
        self.x_plane, self.y_plane, self.filter = (prod(t.shape[2:]) for t in (x, y, weight))
        if max(self.batch * self.x_plane, self.batch * self.y_plane, weight.size) >= 2**31:
            raise GraphError("on a GPU a convolution has fewer than 2**31 pixels and weights")
        heights = x.shape[2], y.shape[2], weight.shape[2]
        widths = x.shape[3], y.shape[3], weight.shape[3]
        down, across = window_axes(**window)
        self.down, self.across = Axis(*heights, *down, *widths), Axis(*widths, *across, 1, 1, 1)
        overhang = self.down.extent() * max(widths) + self.across.extent()
        self.large = max(x.size, y.size, weight.size) + 2 * overhang >= LARGE_OFFSET

    def x_rows(self, x: Tensor) -> tuple[Any, ...]:
        return x, self.ins * self.x_plane, self.x_plane

    def y_rows(self, y: Tensor) -> tuple[Any, ...]:
        return y, self.outs * self.y_plane, self.y_plane

    def filters(self, weight: Tensor) -> tuple[Any, ...]:
        return weight, self.outs * self.ins * self.filter, self.ins * self.filter

    def product(self, rows: int, out: Any, dense: Any, source: Tensor) -> tuple[Any, ...]:
        group_step = prod(source.shape[1:]) // self.groups
        return self.groups, rows, out, dense, (source, group_step, *source.shape[2:]), self.large

    def images(self, dense: Tensor, source: Tensor) -> tuple[int, ...]:
        return self.batch, prod(dense.shape[1:]), prod(source.shape[1:])

    def in_channels(self) -> tuple[int, ...]:
        return self.ins, self.filter, self.x_plane

    def is_depthwise(self, rows: int) -> bool:
        """Whether its groups have too few rows for tiles."""
        return (self.groups > 1 and rows <= _FEW_ROWS) or self.ins == self.outs == 1

    def tiling(
        self, to: Lowering, parts: int, rows: int, columns: int, shapes: Sequence[tuple[int, int]]
    ) -> tuple[int, tuple[int, int]]:
        """The number of tiles, and the shape that leaves the busiest multiprocessor with the fewest
        instructions. For each term a thread does its multiply-adds and reads two vectors, and it
        takes about eight instructions to gather an element."""

        def count(shape: tuple[int, int]) -> int:
            return parts * self.groups * ceil_div(rows, shape[0]) * ceil_div(columns, shape[1])

        def cost(shape: tuple[int, int]) -> int:
            each = prod(shape) + 2 * THREADS + 8 * sum(shape)
            return ceil_div(count(shape), to.multiprocessors) * each

        shape = LARGE_LAYER_TILE if self.large else min(shapes, key=cost)
        return count(shape), shape


def _phases(phases: Sequence[Phase]) -> tuple[Any, ...]:
    return len(phases), *phases, bytes((_PHASES - len(phases)) * _PHASE_BYTES)


def _sweep(
    to: Lowering,
    layer: Layer,
    problem: tuple[Any, ...],
    planes: tuple[Any, ...],
    phases: tuple[Sequence[Phase], Sequence[Phase]],
    bias: Tensor | None,
) -> None:
    """One grid of conv.cu, for every pair of the phases down and across."""
    groups, rows, (out, *_) = problem[:3]
    parts = prod(map(len, phases))
    pixels = layer.batch * prod(max(it.pixels.length for it in axis) for axis in phases)
    arguments = problem, (*planes, pixels, *map(_phases, phases)), bias
    if layer.is_depthwise(rows):
        blocks = ceil_div(groups, CONSTANTS["CONV_GROUPS"]) * rows * ceil_div(pixels, THREADS)
        to.blocks("conv.depthwise", out.dtype, parts * blocks, *arguments)
    else:
        tiles, shape = layer.tiling(to, parts, rows, pixels, SWEEP_TILES)
        to.blocks("conv.conv2d", out.dtype, tiles, *arguments, shape)


def conv2d(
    to: Lowering,
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    **window: int,
) -> None:
    layer = Layer(x, weight, y, groups, **window)
    problem = layer.product(layer.outs, layer.y_rows(y), layer.filters(weight), x)
    planes = layer.images(y, x), layer.in_channels()
    _sweep(to, layer, problem, planes, ([layer.down.forward()], [layer.across.forward()]), bias)


def _backward_phases(axis: Axis) -> list[list[Phase]]:
    """The phases of the input's gradient along an axis, in lists of as many as a grid takes."""
    phases = [axis.backward(phase) for phase in range(min(axis.stride, axis.inputs))]
    return [phases[start : start + _PHASES] for start in range(0, len(phases), _PHASES)]


def conv2d_dx(
    to: Lowering, dx: Tensor, g: Tensor, weight: Tensor, groups: int, **window: int
) -> None:
    layer = Layer(dx, weight, g, groups, **window)
    _, group_step, filter_step = layer.filters(weight)
    problem = layer.product(layer.ins, layer.x_rows(dx), (weight, group_step, layer.filter), g)
    planes = layer.images(dx, g), (layer.outs, filter_step, layer.y_plane)
    for phases in product(_backward_phases(layer.down), _backward_phases(layer.across)):
        _sweep(to, layer, problem, planes, phases, None)


def _column_lanes(layer: Layer) -> int:
    """The threads for each weight of a depthwise layer. More than one can work only where
    conv_order.h has the sums go by columns. No result depends on the number."""
    down, across = layer.down, layer.across
    small = down.taps == across.taps == 3 and down.stride == across.stride <= 2
    if not small or layer.ins * layer.outs * down.dilation * across.dilation > 1:
        return 1
    return ceil_div(across.outputs, ceil_div(across.outputs, WARP))


def conv2d_dw(
    to: Lowering, dweight: Tensor, g: Tensor, x: Tensor, groups: int, **window: int
) -> None:
    layer = Layer(x, dweight, g, groups, **window)
    # This is an upper bound on pk_conv_splits of conv_order.h. The blocks of any more do nothing.
    fit = 1 << (CONSTANTS["CONV_SPLIT_BYTES"] // dweight.nbytes).bit_length() >> 1
    splits = max(min(CONSTANTS["CONV_MAX_SPLITS"], fit, g.shape[0] * g.shape[2]), 1)
    partials = dweight if splits == 1 else to.scratch((splits, dweight.size), g.dtype)
    down, across = layer.down.forward(), layer.across.forward()
    axes = [(a.outputs, a.taps, a.stride, a.dilation) for a in (layer.down, layer.across)]
    sizes = *axes, layer.batch, groups, layer.ins, layer.outs
    problem = (
        layer.product(layer.outs, layer.filters(partials), layer.y_rows(g), x),
        (layer.in_channels(), down.taps, across.taps, x.shape[3]),
        (layer.images(g, x), down.pixels, across.pixels, x.shape[3]),
        sizes,
    )
    if layer.is_depthwise(layer.outs):
        lanes = _column_lanes(layer)
        blocks = splits * ceil_div(dweight.size, THREADS // lanes)
        to.blocks("conv_dw.depthwise_dw", g.dtype, blocks, problem, lanes)
    else:
        tiles, shape = layer.tiling(to, splits, layer.outs, layer.ins * layer.filter, WEIGHT_TILES)
        to.blocks("conv_dw.conv2d_dw", g.dtype, tiles, problem, shape)
    if splits > 1:
        to.threads("conv_dw.add_splits", g.dtype, dweight.size, sizes, dweight, partials)


LOWERINGS = [conv2d, conv2d_dx, conv2d_dw]
