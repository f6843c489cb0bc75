"""Max and average pooling of sequences and images."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.engines.modes import PoolKind
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_count, check_sizes, per_axis
from graph.ops.gather import take_along_axis
from graph.ops.samples import functional, shuffled_grid
from graph.ops.selection import where
from graph.ops.slicing import arange
from graph.ops.window import (
    Taps,
    WindowAxis,
    all_inside,
    as_images,
    check_channels_first,
    in_two_axes,
    result_size,
    unfold,
    window_taps,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "max_pool1d",
    "max_pool2d",
]


def _window_max(windows: Value, inside: Value) -> Value:
    """Of (planes, taps, windows). It picks one element, so that only that one gets the gradient:
    the last NaN, or else the first maximum inside the image."""
    taps = windows.shape[1]
    tap = arange(taps)[:, None]
    is_max = inside & (windows == windows.max(1, keepdims=True))
    first_max = where(is_max, tap, taps - 1).min(1, keepdims=True)
    last_nan = where(windows != windows, tap, -1).max(1, keepdims=True)
    return take_along_axis(windows, where(last_nan < 0, first_max, last_nan), 1)


def _adaptive_taps(length: int, windows: int) -> Taps:
    """Window i runs from floor(i * length / windows) up to ceil((i + 1) * length / windows)."""
    i = arange(windows)
    start = i * length // windows
    at = start + arange(min(length, length // windows + 2))[:, None]
    return Taps(at, at * windows < (i + 1) * length)


class Pool(Composite):
    floats = (0,)
    kernels = ("pool2d", "pool2d_grad")
    axes: int
    """How many of the last axes it pools."""
    params: tuple[int, ...]

    def _result_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError

    def infer(self, x: Tensor) -> Spec:
        check_channels_first(x.shape, self.axes)
        return Spec(self._result_shape(x.shape), x.dtype)

    def _planes(self, ctx: Context, x: Tensor) -> Tensor:
        return as_images(ctx, x, self.axes, (prod(x.shape[: -self.axes]),))

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        x, y = self._planes(ctx, x), ctx.output()
        ctx.launch("pool2d", (self._planes(ctx, y),), (x,), self.params)
        ctx.save(x if self.params[0] == PoolKind.MAX else None)  # backward finds each maximum again
        return y

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        dx = ctx.empty(*ctx.inputs[0])
        ins = self._planes(ctx, grad), *ctx.saved
        ctx.launch("pool2d_grad", (self._planes(ctx, dx),), ins, self.params)
        return (dx,)


class SlidingPool(Pool):
    def __init__(
        self,
        axes: int,
        kind: int,
        size: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        dilation: Any = 1,
        divisor: int = 1,
    ) -> None:
        self.name = name = f"{'max' if kind == PoolKind.MAX else 'avg'}_pool{axes}d"
        self.axes, self.kind, self.ceil_mode, self.divisor = axes, kind, bool(ceil_mode), divisor
        size = check_sizes(size, axes, f"{name}: kernel_size")
        stride = size if stride is None else check_sizes(stride, axes, f"{name}: stride")
        padding = check_sizes(padding, axes, f"{name}: padding", least=0)
        dilation = check_sizes(dilation, axes, f"{name}: dilation")
        if any(2 * pad > n for pad, n in zip(padding, size)):
            raise GraphError(f"{name}: padding {padding} is more than half of kernel_size {size}")
        self.window = tuple(map(WindowAxis, size, stride, padding, padding, dilation))
        size, stride, before, _, dilation = zip(*in_two_axes(self.window))
        self.params = kind, *size, *stride, *before, *dilation, divisor

    def _result_shape(self, shape: Shape) -> Shape:
        return (*shape[: -self.axes], *result_size(shape, self.window, self.ceil_mode))

    def define(self, ctx: Context, x: Operand) -> Value:
        shape = self._result_shape(x.shape)
        taps = window_taps(self.window, x.shape, shape)
        counted = all_inside([axis.inside for axis in taps])
        if self.kind == PoolKind.PADDED:
            ends = [n + axis.after for n, axis in zip(x.shape[-self.axes :], self.window)]
            counted = all_inside([axis.at < end for axis, end in zip(taps, ends)])
        if self.kind == PoolKind.MAX:
            return _window_max(unfold(x, taps, -inf), counted).reshape(shape)
        divisor = self.divisor if self.kind == PoolKind.DIVISOR else counted.sum(0)
        return (unfold(x, taps, 0).sum(1) / divisor).reshape(shape)


class AdaptivePool(Pool):
    params = (PoolKind.ADAPTIVE, *[1] * 9)

    def __init__(self, axes: int, output_size: Any) -> None:
        self.name, self.axes = f"adaptive_avg_pool{axes}d", axes
        what = f"{self.name}: output_size"
        self.size = [
            None if n is None else check_count(n, what) for n in per_axis(output_size, axes, what)
        ]

    def _result_shape(self, shape: Shape) -> Shape:
        sizes = [wanted or given for wanted, given in zip(self.size, shape[-self.axes :])]
        return (*shape[: -self.axes], *sizes)

    def define(self, ctx: Context, x: Operand) -> Value:
        shape = self._result_shape(x.shape)
        taps = list(map(_adaptive_taps, x.shape[-self.axes :], shape[-self.axes :]))
        count = all_inside([axis.inside for axis in taps]).sum(0)
        return (unfold(x, taps, 0).sum(1) / count).reshape(shape)


_distinct = partial(shuffled_grid, 1 / 64)


def _sliding_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(_distinct(rng, 2, 5, 4, 5), 2)
    yield Sample(_distinct(rng, 3, 2, 6, 5), 3, 2, 1)
    yield Sample(_distinct(rng, 2, 6, 5), (3, 2), stride=2, padding=1, ceil_mode=True)
    yield Sample(_distinct(rng, 0, 2, 4, 4), 2)


def _max_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _sliding_samples(rng)
    yield Sample(_distinct(rng, 2, 2, 7, 6), (2, 3), stride=(1, 2), padding=1, dilation=(3, 2))


def _average_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _sliding_samples(rng)
    yield Sample(_distinct(rng, 2, 2, 6, 5), 3, 2, 1, ceil_mode=True, count_include_pad=False)
    yield Sample(_distinct(rng, 2, 2, 4, 5), 2, 1, divisor_override=3)


def _adaptive_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(2, 5, 3, 4)), 1)
    yield Sample(rng.normal(size=(3, 2, 7, 3)), (3, 5))
    yield Sample(rng.normal(size=(2, 4, 5)), (None, 2))
    yield Sample(rng.normal(size=(0, 2, 4, 4)), 2)


@register(_max_samples, functional("max_pool2d"))
def max_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    """The largest element of each window. `stride` defaults to `kernel_size`. Of equal elements,
    the first gets the gradient."""
    return apply(SlidingPool(2, PoolKind.MAX, kernel_size, stride, padding, ceil_mode, dilation), x)


@register(_average_samples, functional("avg_pool2d"), tolerance="accumulating")
def avg_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """The mean of each window. `stride` defaults to `kernel_size`."""
    kind, divisor = PoolKind.PADDED if count_include_pad else PoolKind.INSIDE, 1
    if divisor_override is not None:
        kind = PoolKind.DIVISOR
        divisor = check_count(divisor_override, "avg_pool2d: divisor_override")
    return apply(SlidingPool(2, kind, kernel_size, stride, padding, ceil_mode, divisor=divisor), x)


@register(_adaptive_samples, functional("adaptive_avg_pool2d"), tolerance="accumulating")
def adaptive_avg_pool2d(x: Any, output_size: Any) -> Value:
    """Means over windows that are chosen to give `output_size`, in which None keeps x's size."""
    return apply(AdaptivePool(2, output_size), x)


def _sequence_samples(rng: np.random.Generator, **options: Any) -> Iterator[Sample]:
    yield Sample(_distinct(rng, 2, 3, 7), 2)
    yield Sample(_distinct(rng, 2, 8), (3,), 2, 1, ceil_mode=True, **options)
    yield Sample(_distinct(rng, 0, 2, 4), 2)


@register(partial(_sequence_samples, dilation=2), functional("max_pool1d"))
def max_pool1d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    """`max_pool2d` for (batch, channels, length)."""
    return apply(SlidingPool(1, PoolKind.MAX, kernel_size, stride, padding, ceil_mode, dilation), x)


@register(
    partial(_sequence_samples, count_include_pad=False),
    functional("avg_pool1d"),
    tolerance="accumulating",
)
def avg_pool1d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """`avg_pool2d` for (batch, channels, length)."""
    kind = PoolKind.PADDED if count_include_pad else PoolKind.INSIDE
    return apply(SlidingPool(1, kind, kernel_size, stride, padding, ceil_mode), x)


def _adaptive_sequence_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(2, 3, 7)), 3)
    yield Sample(rng.normal(size=(2, 3)), (5,))
    yield Sample(rng.normal(size=(0, 2, 4)), 1)


@register(_adaptive_sequence_samples, functional("adaptive_avg_pool1d"), tolerance="accumulating")
def adaptive_avg_pool1d(x: Any, output_size: Any) -> Value:
    """`adaptive_avg_pool2d` for (batch, channels, length)."""
    return apply(AdaptivePool(1, output_size), x)
