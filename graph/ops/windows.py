"""What convolution and pooling share: their arguments, and how a window slides over an image."""

from __future__ import annotations

from typing import Any, NamedTuple

from graph.engines.arrays import check_shape
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape
from graph.ops.common import whole

Pair = tuple[int, int]
_LIMIT = 2**31  # so that no product of an argument and a size overflows in a kernel


def counted(given: Any, what: str, least: int = 1) -> int:
    if not least <= (count := whole(given, what)) < _LIMIT:
        raise GraphError(f"{what} must be at least {least} and below 2**31, not {given!r}")
    return count


def both(given: Any, what: str) -> tuple[Any, Any]:
    """An argument for the height and the width, which may be given once for both."""
    parts = given if isinstance(given, tuple | list) else (given,)
    if len(parts) not in (1, 2):
        raise GraphError(f"{what} must be one number or two, not {given!r}")
    return parts[0], parts[-1]


def pair(given: Any, what: str, least: int = 1) -> Pair:
    height, width = both(given, what)
    return counted(height, what, least), counted(width, what, least)


def check_images(shape: Shape) -> None:
    if len(shape) not in (3, 4):
        raise GraphError(
            f"x must be (batch, channels, height, width) or one such image, not shape {shape}"
        )
    if 0 in shape[-3:]:
        raise GraphError(f"x has shape {shape}, and only the batch may be empty")


class Slide(NamedTuple):
    """A window along one axis, with the padding before and after the image."""

    size: int
    stride: int
    before: int
    after: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def stops(self, length: int, ceil_mode: bool) -> int:
        room = length + self.before + self.after - self.extent
        stops = room // self.stride + 1
        # A last window may hang over the end, if it starts before the padding there.
        overhang = ceil_mode and room % self.stride and stops * self.stride < length + self.before
        return stops + bool(overhang)


def slid(shape: Shape, down: Slide, across: Slide, ceil_mode: bool = False) -> Pair:
    """The height and width of the result."""
    height, width = shape[-2:]
    padded = height + down.before + down.after, width + across.before + across.after
    check_shape((*shape[:-2], *padded), "x with its padding")
    result = down.stops(height, ceil_mode), across.stops(width, ceil_mode)
    if min(result) < 1:
        raise GraphError(
            f"the window covers {down.extent}x{across.extent} pixels, but x has shape {shape}, "
            f"which is only {padded[0]}x{padded[1]} with its padding"
        )
    return result
