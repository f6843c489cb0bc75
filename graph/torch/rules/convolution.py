"""Convolutions, and the unfolding of an image into its windows."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch._prims_common import suggest_memory_format

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.table import rule
from graph.torch.rules.linear import require_floats
from graph.torch.trace.stand_ins import stand_in
from graph.torch.trace.symbols import expression, is_expression


def per_axis(sizes: int | list[int], axes: int) -> list[int]:
    """ATen lets one number stand for all the axes."""
    sizes = sizes if isinstance(sizes, list) else [sizes]
    return sizes * axes if len(sizes) == 1 else sizes


def tap_positions(windows: int, size: int, stride: int, dilation: int) -> np.ndarray:
    """(windows, size): where each tap of each window lies along an axis, padding included."""
    return np.arange(windows)[:, None] * stride + np.arange(size) * dilation


@rule(aten.conv1d, aten.conv2d, aten.conv3d, aten._convolution_mode)
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
    result: Var,
) -> Value:
    require_floats(x)
    axes = weight.ndim - 2
    stride, dilation = per_axis(stride, axes), per_axis(dilation, axes)
    pads: Any = per_axis(0 if isinstance(padding, str) else padding, axes)
    pads = padding if padding == "same" else pads
    if axes < 3:
        return (ops.conv1d, ops.conv2d)[axes - 1](x, weight, bias, stride, pads, dilation, groups)

    # The planes under each window's depth become channels of one image.
    (channels, _, *plane), (outputs, depth, *new_plane) = x.shape[-4:], result.shape[-4:]
    batch, size = prod(x.shape[:-4]), weight.shape[2]
    total = (size - 1) * dilation[0] if padding == "same" else 2 * pads[0]
    padded = ops.pad(x, {-3: (total // 2, total - total // 2)}) if total else x
    windows = ops.take(padded, tap_positions(depth, size, stride[0], dilation[0]), -3)
    images = ops.swapaxes(windows, -5, -4).reshape(batch * depth, channels * size, *plane)
    filters, pads = ops.flatten(weight, 1, 2), pads if padding == "same" else pads[1:]
    y = ops.conv2d(images, filters, bias, stride[1:], pads, dilation[1:], groups)
    return ops.swapaxes(y.reshape(*x.shape[:-4], depth, outputs, *new_plane), -4, -3)


@rule(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    groups: int,
    dilation: list[int],
    result: Var,
) -> Value:
    require_floats(x)
    axes = weight.ndim - 2
    stride, padding, extra, dilation = (
        per_axis(it, axes) for it in (stride, padding, output_padding, dilation)
    )
    if axes < 3:
        op = (ops.conv_transpose1d, ops.conv_transpose2d)[axes - 1]
        return op(x, weight, bias, stride, padding, extra, groups, dilation)

    # Each plane gives one image for each tap of the depth, and those that meet are added.
    (channels, depth, *plane), (outputs, new_depth, *new_plane) = x.shape[-4:], result.shape[-4:]
    batch, size, area = prod(x.shape[:-4]), weight.shape[2], prod(new_plane)
    images = ops.swapaxes(x, -4, -3).reshape(batch * depth, channels, *plane)
    options = stride[1:], padding[1:], extra[1:], groups, dilation[1:]
    y = ops.conv_transpose2d(images, ops.flatten(weight, 1, 2), None, *options)
    y = ops.swapaxes(y.reshape(batch, depth, outputs, size, area), 1, 2)
    at = tap_positions(depth, size, stride[0], dilation[0])
    y = _added_at(y, at, (batch * outputs, new_depth + 2 * padding[0], area), x.dtype)
    y = y[:, padding[0] : padding[0] + new_depth].reshape(result.shape)
    return y if bias is None else y + bias[:, None, None, None]


def _added_at(x: Value, at: np.ndarray, shape: tuple[int, int, int], dtype: np.dtype) -> Value:
    """Zeros (outer, n, inner), to which each slice of x is added at its place along n."""
    slices = shape[0], at.size, shape[2]
    indices = ops.broadcast_to(at.reshape(at.size, 1), slices)
    return ops.scatter_add(ops.zeros(shape, dtype), 1, indices, x.reshape(slices))


# The further arguments of `_convolution` only choose among the kernels of a GPU.
@rule(aten.convolution, aten._convolution)
def convolution(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    result: Var,
    benchmark: bool = False,
    deterministic: bool = False,
    allow_tf32: bool = False,
) -> Value:
    if transposed:
        options = stride, padding, output_padding, groups, dilation
        return conv_transpose(x, weight, bias, *options, result)
    return conv(x, weight, bias, stride, padding, dilation, groups, result)


def _for_any_batch(op: Any, x: torch.Tensor, weight: torch.Tensor, *args: Any) -> torch.Tensor:
    """PyTorch's shape rule picks a kernel by the size of the batch, and the trace would hold only
    for sizes with that kernel. So it is shown two rows."""
    if x.ndim != weight.ndim or not is_expression(expression(x.shape[0])):
        return op(x, weight, *args)
    y = op(x[:2], weight, *args)
    layout = suggest_memory_format(y)
    shape = x.shape[0], *y.shape[1:]
    return torch.empty(shape, dtype=y.dtype, device=y.device, memory_format=layout).copy_(y[0])


for _op in (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten._convolution):
    stand_in(_op)(partial(_for_any_batch, _op))


@rule(aten.conv_tbc)
def conv_tbc(x: Operand, weight: Operand, bias: Operand, pad: int) -> Value:
    require_floats(x)
    y = ops.conv1d(ops.transpose(x, (1, 2, 0)), ops.transpose(weight), bias, padding=pad)
    return ops.transpose(y, (2, 0, 1))


def _window_pixels(image: Any, *window: list[int]) -> tuple[np.ndarray, list[int], list[int]]:
    """The place of each (tap, window) in the flat padded image, that image's sizes, and the
    padding. `window` is the size, the dilation, the padding and the stride."""
    size, dilation, padding, stride = (per_axis(it, 2) for it in window)
    padded = [n + 2 * pad for n, pad in zip(image, padding)]
    down, across = (
        tap_positions((n - (k - 1) * d - 1) // s + 1, k, s, d).T
        for n, k, s, d in zip(padded, size, stride, dilation)
    )
    return down[:, None, :, None] * padded[1] + across[None, :, None, :], padded, padding


@rule(aten.im2col)
def im2col(
    x: Operand,
    kernel_size: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
    result: Var,
) -> Value:
    at, _, (top, left) = _window_pixels(x.shape[-2:], kernel_size, dilation, padding, stride)
    padded = ops.pad(x, {-2: (top, top), -1: (left, left)}) if top or left else x
    return ops.take(ops.flatten(padded, -2), at, -1).reshape(result.shape)


@rule(aten.col2im)
def col2im(
    x: Operand,
    output_size: list[int],
    kernel_size: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
    result: Var,
) -> Value:
    *planes, height, width = result.shape
    at, padded, (top, left) = _window_pixels(
        (height, width), kernel_size, dilation, padding, stride
    )
    images = _added_at(x, at, (prod(planes), prod(padded), 1), x.dtype).reshape(*planes, *padded)
    return images[..., top : top + height, left : left + width]
