"""What convolution and pooling share: how a window slides over an image."""

from __future__ import annotations

from typing import NamedTuple

from graph.engines.arrays import check_shape
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape
from graph.ops.arguments import Pair


def check_images(shape: Shape) -> None:
    if len(shape) not in (3, 4):
        raise GraphError(
            f"x must be (batch, channels, height, width) or one such image, not shape {shape}"
        )
    if 0 in shape[-3:]:
        raise GraphError(f"x has shape {shape}, and only the batch may be empty")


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
