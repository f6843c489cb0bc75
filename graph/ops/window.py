"""What convolution and pooling share: how a window slides over a sequence or an image."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.arrays import check_shape
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Tensor
from graph.ops.gather import take_along_axis
from graph.ops.selection import where
from graph.ops.slicing import arange

AXIS_NAMES = {1: "length", 2: "height, width"}


def check_channels_first(shape: Shape, axes: int) -> None:
    """x is a batch of sequences or of images, by its count of spatial `axes`, or just one."""
    if len(shape) - axes not in (1, 2):
        raise GraphError(
            f"x must be (batch, channels, {AXIS_NAMES[axes]}), or that without the batch, "
            f"not shape {shape}"
        )
    if 0 in shape[-axes - 1 :]:
        raise GraphError(f"x has shape {shape}, and only the batch may be empty")


class Taps(NamedTuple):
    """Along one axis, the element that each tap of each window reads."""

    at: Value
    """Its index, as (taps, windows)."""
    inside: Value
    """Whether it is part of the image, and not padding."""


class WindowAxis(NamedTuple):
    """A window along one axis, with the padding before and after the image."""

    size: int
    stride: int
    before: int
    after: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: int, ceil_mode: bool) -> int:
        room = length + self.before + self.after - self.extent
        count = room // self.stride + 1
        # A last window may hang over the end, if it starts before the padding there.
        overhang = ceil_mode and room % self.stride and count * self.stride < length + self.before
        return count + bool(overhang)

    def taps(self, length: int, windows: int) -> Taps:
        at = (
            arange(self.size)[:, None] * self.dilation + arange(windows) * self.stride - self.before
        )
        return Taps(at, (at >= 0) & (at < length))


Window = tuple[WindowAxis, ...]
"""One axis for a sequence, and two for an image."""


def in_two_axes(window: Window) -> Window:
    """The kernels know only images, so they take a sequence as an image of one row."""
    return (WindowAxis(1, 1, 0, 0, 1), *window)[-2:]


def as_images(ctx: Context, x: Tensor, axes: int, leading: Shape) -> Tensor:
    """Contiguous, as (*leading, height, width), where x ends in that many spatial `axes`."""
    return ctx.reshape(ctx.contiguous(x), (*leading, *(1, *x.shape[-axes:])[-2:]))


def result_size(shape: Shape, window: Window, ceil_mode: bool = False) -> Shape:
    """The result's spatial sizes."""
    lengths = shape[-len(window) :]
    padded = [n + axis.before + axis.after for axis, n in zip(window, lengths)]
    check_shape((*shape[: -len(window)], *padded), "x with its padding")
    result = tuple([axis.positions(n, ceil_mode) for axis, n in zip(window, lengths)])
    if min(result) < 1:
        extent = "x".join(str(axis.extent) for axis in window)
        raise GraphError(
            f"the window covers {extent} {'pixels' if len(window) == 2 else 'elements'}, but x has "
            f"shape {shape}, which is only {'x'.join(map(str, padded))} with its padding"
        )
    return result


def window_taps(window: Window, shape: Shape, result: Shape) -> list[Taps]:
    """The taps of each axis, from the shapes of x and of the result."""
    return list(map(WindowAxis.taps, window, shape[-len(window) :], result[-len(window) :]))


def _joined(tables: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """From a table of (taps, windows) for each axis, that of the whole window."""
    if len(tables) == 1:
        return tables[0]
    down, across = tables
    both = combine(down[:, None, :, None], across[None, :, None, :])
    return both.reshape(down.shape[0] * across.shape[0], -1)


def all_inside(masks: Sequence[Value]) -> Value:
    return _joined(masks, operator.and_)


def unfold(x: Operand, taps: Sequence[Taps], padding: float) -> Value:
    """The elements of every window of every plane (im2col), as (planes, taps, windows)."""
    planes, plane = prod(x.shape[: -len(taps)]), prod(x.shape[-len(taps) :])
    inside = all_inside([axis.inside for axis in taps])
    at = _joined([axis.at for axis in taps], lambda rows, columns: rows * x.shape[-1] + columns)
    taken = take_along_axis(x.reshape(planes, plane), where(inside, at, 0).reshape(1, -1))
    return where(inside, taken.reshape(planes, inside.shape[0], inside.shape[1]), padding)
