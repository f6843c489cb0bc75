"""Pooling. A volume is pooled by planes and then in depth, which keeps PyTorch's order of ties."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.table import rule
from graph.torch.rules.convolution import per_axis, tap_positions
from graph.torch.rules.linear import require_floats
from graph.torch.trace.stand_ins import stand_in


def _pooled(pool: Callable[..., Value], x: Operand, result: Var, *options: Any) -> Value:
    """`pool` takes images. Each option is its values by axis, and the value that leaves an axis as
    it is."""
    require_floats(x)
    axes = len(options[0][0])
    image, new_image = ((1, *it.shape[-axes:])[-2:] for it in (x, result))
    planes = x.reshape(prod(x.shape[: -min(axes, 2)]), 1, *image)
    y = pool(planes, *[(neutral, *values)[-2:] for values, neutral in options])
    if axes == 3:
        columns = y.reshape(prod(x.shape[:-3]), 1, x.shape[-3], prod(new_image))
        y = pool(columns, *[(values[0], neutral) for values, neutral in options])
    return y.reshape(result.shape)


def _window(axes: int, size: list[int], stride: list[int], padding: list[int]) -> list[Any]:
    given = size, stride or size, padding
    return [(per_axis(it, axes), neutral) for it, neutral in zip(given, (1, 1, 0))]


def _avg_pool(
    axes: int,
    x: Operand,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    result: Var,
    divisor_override: int | None = None,
) -> Value:
    pool = partial(
        ops.avg_pool2d,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor_override=None if divisor_override is None else 1,
    )
    window = _window(axes, kernel_size, stride, padding)
    y = _pooled(pool, x, result, *window)
    return y if divisor_override is None else y / divisor_override


def _adaptive_avg_pool(axes: int, x: Operand, output_size: list[int], result: Var) -> Value:
    if prod(result.shape[-axes:]) == 1:
        return x.mean((*range(-axes, 0),), keepdims=True)
    return _pooled(ops.adaptive_avg_pool2d, x, result, (result.shape[-axes:], None))


def _max_pool(
    axes: int,
    x: Operand,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    results: list[Var],
) -> list[Value | None]:
    window = [*_window(axes, kernel_size, stride, padding), (per_axis(dilation, axes), 1)]
    y = _pooled(partial(ops.max_pool2d, ceil_mode=ceil_mode), x, results[0], *window)
    if len(results) == 1:
        return [y]
    tables = []
    sizes = x.shape[-axes:], results[0].shape[-axes:], *[values for values, _ in window]
    for length, windows, size, step, before, gap in zip(*sizes):
        at = tap_positions(windows, size, step, gap) - before
        inside = (at >= 0) & (at < length)
        if not inside.any(1).all():  # a window has only padding
            return [y, None]
        tables.append(np.where(inside, at, np.where(inside, at, -1).max(1, keepdims=True)))
    return [y, _indices_of_maxima(x, [np.sort(it, 1) for it in tables])]


def _adaptive_max_pool(axes: int, x: Operand, output_size: list[int], result: Var) -> list[Value]:
    tables, sizes = [], [*zip(x.shape[-axes:], result.shape[-axes:])]
    for length, windows in sizes:
        i = np.arange(windows)[:, None]
        start, stop = i * length // windows, -(-(i + 1) * length // windows)
        tables.append(np.minimum(start + np.arange((stop - start).max(initial=1)), stop - 1))
    indices = _indices_of_maxima(x, tables)
    if all(windows and length % windows == 0 for length, windows in sizes):
        size = [length // windows for length, windows in sizes]
        return [_pooled(ops.max_pool2d, x, result, (size, 1)), indices]
    y = ops.take_along_axis(ops.flatten(x, -axes), ops.flatten(indices, -axes))
    return [y.reshape(result.shape), indices]


def _indices_of_maxima(x: Operand, tables: Sequence[np.ndarray]) -> Value:
    """Where in its flat plane each window has its last NaN, or else its first maximum. Each of the
    last axes has a table (windows, taps) of rising positions, which may repeat."""
    plane = x.shape[-len(tables) :]
    values: Value = ops.stop_gradient(x)
    indices = ops.broadcast_to(ops.arange(prod(plane)).reshape(plane), x.shape)
    for axis, table in zip(range(-1, -len(tables) - 1, -1), tables[::-1]):
        values, indices = ops.take(values, table, axis), ops.take(indices, table, axis)
        tap = ops.arange(table.shape[1]).reshape(-1, *[1] * (-1 - axis))
        last_nan = ops.where(ops.isnan(values), tap, -1).max(axis, keepdims=True)
        best = ops.where(last_nan < 0, ops.argmax(values, axis, keepdims=True), last_nan)
        values, indices = (
            ops.squeeze(ops.take_along_axis(it, best, axis), axis) for it in (values, indices)
        )
    return indices


@stand_in(aten.max_pool1d_with_indices)
def _as_one_row(x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """PyTorch's own shape rule for a sequence fixes its length."""
    *window, ceil_mode = args
    if x.ndim not in (2, 3) or any(len(it) > 1 for it in window):
        return aten.max_pool1d_with_indices(x, *args)  # for its error
    size, stride, padding, dilation = window
    in_two_axes = [1, *size], [1, *(stride or size)], [0, *padding], [1, *dilation]
    results = aten.max_pool2d_with_indices(x.unsqueeze(-2), *in_two_axes, ceil_mode)
    return tuple(it.squeeze(-2).clone() for it in results)


stand_in(aten.max_pool1d)(lambda *args: _as_one_row(*args)[0])

for _axes in (1, 2, 3):
    _pool = f"pool{_axes}d"
    rule(getattr(aten, f"avg_{_pool}"))(partial(_avg_pool, _axes))
    rule(getattr(aten, f"max_{_pool}"))(partial(_max_pool, _axes))
    rule(getattr(aten, f"max_{_pool}_with_indices"))(partial(_max_pool, _axes))
    rule(getattr(aten, f"adaptive_avg_{_pool}"))(partial(_adaptive_avg_pool, _axes))
    rule(getattr(aten, f"adaptive_max_{_pool}"))(partial(_adaptive_max_pool, _axes))
rule(aten._adaptive_avg_pool2d)(partial(_adaptive_avg_pool, 2))
rule(aten._adaptive_avg_pool3d)(partial(_adaptive_avg_pool, 3))
