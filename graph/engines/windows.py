"""The window of a convolution or a pooling, from the params that their kernels share."""

from __future__ import annotations

from typing import NamedTuple


class WindowAxis(NamedTuple):
    stride: int
    padding: int
    """The zeros that come before the first element."""
    dilation: int


def window_axes(
    stride_h: int, stride_w: int, top: int, left: int, dilation_h: int, dilation_w: int
) -> tuple[WindowAxis, WindowAxis]:
    """The window along the height, and along the width."""
    return WindowAxis(stride_h, top, dilation_h), WindowAxis(stride_w, left, dilation_w)
