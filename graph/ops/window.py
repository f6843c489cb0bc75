"""What convolution and pooling share: how a window slides over an image."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.arrays import check_shape
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape
from graph.ops.arguments import Pair
from graph.ops.gather import take_along_axis
from graph.ops.selection import where
from graph.ops.slicing import arange


def check_images(shape: Shape) -> None:
    if len(shape) not in (3, 4):
        raise GraphError(
            f"x must be (batch, channels, height, width) or one such image, not shape {shape}"
        )
    if 0 in shape[-3:]:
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


def result_size(
    shape: Shape, down: WindowAxis, across: WindowAxis, ceil_mode: bool = False
) -> Pair:
    """The height and width of the result."""
    height, width = shape[-2:]
    padded = height + down.before + down.after, width + across.before + across.after
    check_shape((*shape[:-2], *padded), "x with its padding")
    result = down.positions(height, ceil_mode), across.positions(width, ceil_mode)
    if min(result) < 1:
        raise GraphError(
            f"the window covers {down.extent}x{across.extent} pixels, but x has shape {shape}, "
            f"which is only {padded[0]}x{padded[1]} with its padding"
        )
    return result


def _outer(down: Value, across: Value) -> tuple[Value, Value]:
    """Both as they broadcast to (taps down, taps across, windows down, windows across)."""
    return down[:, None, :, None], across[None, :, None, :]


def both_inside(down: Value, across: Value) -> Value:
    """From a mask for each axis, the mask of the image, as (taps, windows)."""
    rows, columns = _outer(down, across)
    return (rows & columns).reshape(down.shape[0] * across.shape[0], -1)


def unfold(x: Operand, down: Taps, across: Taps, padding: float) -> Value:
    """The elements of every window of every plane (im2col), as (planes, taps, windows)."""
    planes, (height, width) = prod(x.shape[:-2]), x.shape[-2:]
    inside = both_inside(down.inside, across.inside)
    rows, columns = _outer(down.at, across.at)
    at = where(inside.reshape(1, -1), (rows * width + columns).reshape(1, -1), 0)
    taken = take_along_axis(x.reshape(planes, height * width), at)
    return where(inside, taken.reshape(planes, inside.shape[0], inside.shape[1]), padding)
