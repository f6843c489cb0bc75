"""Max and average pooling over the last two axes of images."""

from __future__ import annotations

from collections.abc import Iterator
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
from graph.ops.arguments import as_pair, check_count, check_pair
from graph.ops.gather import take_along_axis
from graph.ops.selection import where
from graph.ops.slicing import arange
from graph.ops.window import Taps, WindowAxis, both_inside, check_images, result_size, unfold

__all__ = ["adaptive_avg_pool2d", "avg_pool2d", "max_pool2d"]


def _planes(ctx: Context, x: Tensor) -> Tensor:
    return ctx.reshape(ctx.contiguous(x), (prod(x.shape[:-2]), *x.shape[-2:]))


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
    # There is no integer division, so this counts the elements that end before the window starts.
    start = (arange(1, length + 1)[:, None] * windows <= i * length).sum(0)
    at = start + arange(min(length, length // windows + 2))[:, None]
    return Taps(at, at * windows < (i + 1) * length)


class Pool(Composite):
    floats = (0,)
    kernels = ("pool2d", "pool2d_grad")
    params: tuple[int, ...]

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        x, y = _planes(ctx, x), ctx.output()
        ctx.launch("pool2d", (_planes(ctx, y),), (x,), self.params)
        ctx.save(x if self.params[0] == PoolKind.MAX else None)  # backward finds each maximum again
        return y

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        dx = ctx.empty(*ctx.inputs[0])
        ctx.launch(
            "pool2d_grad", (_planes(ctx, dx),), (_planes(ctx, grad), *ctx.saved), self.params
        )
        return (dx,)


class SlidingPool(Pool):
    def __init__(
        self,
        name: str,
        kind: int,
        size: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        dilation: Any = 1,
        divisor: int = 1,
    ) -> None:
        self.name, self.ceil_mode = name, bool(ceil_mode)
        self.kind, self.divisor = kind, divisor
        size = check_pair(size, f"{name}: kernel_size")
        stride = size if stride is None else check_pair(stride, f"{name}: stride")
        padding = check_pair(padding, f"{name}: padding", least=0)
        dilation = check_pair(dilation, f"{name}: dilation")
        if any(2 * pad > n for pad, n in zip(padding, size)):
            raise GraphError(f"{name}: padding {padding} is more than half of kernel_size {size}")
        self.down, self.across = map(WindowAxis, size, stride, padding, padding, dilation)
        self.params = kind, *size, *stride, *padding, *dilation, divisor

    def infer(self, x: Tensor) -> Spec:
        check_images(x.shape)
        result = result_size(x.shape, self.down, self.across, self.ceil_mode)
        return Spec((*x.shape[:-2], *result), x.dtype)

    def define(self, ctx: Context, x: Operand) -> Value:
        height, width = x.shape[-2:]
        size = result_size(x.shape, self.down, self.across, self.ceil_mode)
        down, across = self.down.taps(height, size[0]), self.across.taps(width, size[1])
        counted = both_inside(down.inside, across.inside)
        if self.kind == PoolKind.PADDED:
            counted = both_inside(
                down.at < height + self.down.after, across.at < width + self.across.after
            )
        if self.kind == PoolKind.MAX:
            y = _window_max(unfold(x, down, across, -inf), counted)
        else:
            divisor = self.divisor if self.kind == PoolKind.DIVISOR else counted.sum(0)
            y = unfold(x, down, across, 0).sum(1) / divisor
        return y.reshape((*x.shape[:-2], *size))


class AdaptivePool(Pool):
    name = "adaptive_avg_pool2d"
    params = (PoolKind.ADAPTIVE, *[1] * 9)

    def __init__(self, output_size: Any) -> None:
        what = f"{self.name}: output_size"
        self.size = [
            None if n is None else check_count(n, what) for n in as_pair(output_size, what)
        ]

    def _result_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], *[wanted or given for wanted, given in zip(self.size, shape[-2:])])

    def infer(self, x: Tensor) -> Spec:
        check_images(x.shape)
        return Spec(self._result_shape(x.shape), x.dtype)

    def define(self, ctx: Context, x: Operand) -> Value:
        shape = self._result_shape(x.shape)
        down, across = map(_adaptive_taps, x.shape[-2:], shape[-2:])
        count = both_inside(down.inside, across.inside).sum(0)
        return (unfold(x, down, across, 0).sum(1) / count).reshape(shape)


def _twin(function: str) -> Any:
    return lambda torch, *args, **options: getattr(torch.nn.functional, function)(*args, **options)


def _spaced(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """No two elements are close enough for a finite difference to change a maximum."""
    return (rng.permutation(prod(shape)).reshape(shape) - prod(shape) / 2) / 64


def _sliding_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(_spaced(rng, 2, 5, 4, 5), 2)
    yield Sample(_spaced(rng, 3, 2, 6, 5), 3, 2, 1)
    yield Sample(_spaced(rng, 2, 6, 5), (3, 2), stride=2, padding=1, ceil_mode=True)
    yield Sample(_spaced(rng, 0, 2, 4, 4), 2)


def _max_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _sliding_samples(rng)
    yield Sample(_spaced(rng, 2, 2, 7, 6), (2, 3), stride=(1, 2), padding=1, dilation=(3, 2))


def _average_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _sliding_samples(rng)
    yield Sample(_spaced(rng, 2, 2, 6, 5), 3, 2, 1, ceil_mode=True, count_include_pad=False)
    yield Sample(_spaced(rng, 2, 2, 4, 5), 2, 1, divisor_override=3)


def _adaptive_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(2, 5, 3, 4)), 1)
    yield Sample(rng.normal(size=(3, 2, 7, 3)), (3, 5))
    yield Sample(rng.normal(size=(2, 4, 5)), (None, 2))
    yield Sample(rng.normal(size=(0, 2, 4, 4)), 2)


@register(_max_samples, _twin("max_pool2d"))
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
    op = SlidingPool("max_pool2d", PoolKind.MAX, kernel_size, stride, padding, ceil_mode, dilation)
    return apply(op, x)


@register(_average_samples, _twin("avg_pool2d"), tolerance="accumulating")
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
        kind, divisor = (
            PoolKind.DIVISOR,
            check_count(divisor_override, "avg_pool2d: divisor_override"),
        )
    op = SlidingPool("avg_pool2d", kind, kernel_size, stride, padding, ceil_mode, divisor=divisor)
    return apply(op, x)


@register(_adaptive_samples, _twin("adaptive_avg_pool2d"), tolerance="accumulating")
def adaptive_avg_pool2d(x: Any, output_size: Any) -> Value:
    """Means over windows that are chosen to give `output_size`, in which None keeps x's size."""
    return apply(AdaptivePool(output_size), x)
