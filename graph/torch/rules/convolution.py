"""Convolutions."""

from __future__ import annotations

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.table import aten, rule


def per_axis(sizes: list[int], axes: int) -> list[int]:
    """ATen lets one number stand for all the axes."""
    return sizes * axes if len(sizes) == 1 else sizes


@rule(aten.conv1d, aten.conv2d)
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
) -> Value:
    axes = weight.ndim - 2
    padding = padding if isinstance(padding, str) else per_axis(padding, axes)
    op = ops.conv1d if axes == 1 else ops.conv2d
    return op(x, weight, bias, per_axis(stride, axes), padding, per_axis(dilation, axes), groups)
