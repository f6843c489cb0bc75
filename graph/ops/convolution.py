"""Convolutions of sequences and images, and their transposes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.arrays import check_shape
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_count, check_sizes
from graph.ops.common import reduce
from graph.ops.correlation import INPUT, KERNELS, OUTPUT, WEIGHT, Correlation
from graph.ops.samples import functional
from graph.ops.window import AXIS_NAMES, Window, WindowAxis, check_channels_first, result_size

__all__ = ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"]


class Conv(Composite):
    floats = (0, 1, 2)
    kernels = KERNELS
    family, weight_channels = "conv", "out_channels, in_channels / groups"
    source, target = INPUT, OUTPUT
    """The parts that x and the result play in the `Correlation`."""

    def __init__(self, axes: int, stride: Any, padding: Any, dilation: Any, groups: Any) -> None:
        self.name = name = f"{self.family}{axes}d"
        self.axes = axes
        self.stride = check_sizes(stride, axes, f"{name}: stride")
        self.dilation = check_sizes(dilation, axes, f"{name}: dilation")
        self.groups = check_count(groups, f"{name}: groups")
        named = isinstance(padding, str) and self.source == INPUT
        if named and padding not in ("same", "valid"):
            raise GraphError(f"{name}: padding is numbers, 'same' or 'valid', not {padding!r}")
        self.same = named and padding == "same"
        self.padding = check_sizes(0 if named else padding, axes, f"{name}: padding", least=0)
        if self.same and max(self.stride) > 1:
            raise GraphError(f"{name}: padding='same' needs a stride of 1, not {stride!r}")

    def _window(self, weight: Shape) -> Iterator[WindowAxis]:
        for size, stride, pad, dilation in zip(
            weight[2:], self.stride, self.padding, self.dilation
        ):
            total = (size - 1) * dilation if self.same else 2 * pad
            yield WindowAxis(size, stride, total // 2, total - total // 2, dilation)

    def _channels(self, weight: Shape) -> tuple[int, int]:
        """The channels of x and of the result."""
        return weight[1] * self.groups, weight[0]

    def _result_size(self, x: Shape, window: Window) -> Shape:
        return result_size(x, window)

    def _correlation(self, x: Shape, weight: Shape) -> Correlation:
        window = tuple(self._window(weight))
        y = (*x[: -self.axes - 1], self._channels(weight)[1], *self._result_size(x, window))
        shapes = (x, weight, y) if self.source == INPUT else (y, weight, x)
        return Correlation(shapes, window, self.groups)

    def infer(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Spec:
        check_channels_first(x.shape, self.axes)
        if weight.ndim != self.axes + 2 or 0 in weight.shape:
            raise GraphError(
                f"the weight must be ({self.weight_channels}, {AXIS_NAMES[self.axes]}) and not "
                f"empty, but has shape {weight.shape}"
            )
        if weight.shape[0] % self.groups:
            side = "output" if self.source == INPUT else "input"
            raise GraphError(
                f"groups={self.groups} does not divide the {weight.shape[0]} {side} channels of a "
                f"weight of shape {weight.shape}"
            )
        ins, outs = self._channels(weight.shape)
        if x.shape[-self.axes - 1] != ins:
            raise GraphError(
                f"a weight of shape {weight.shape} with groups={self.groups} takes {ins} "
                f"channels, but x has shape {x.shape}, with {x.shape[-self.axes - 1]}"
            )
        if bias is not None and bias.shape != (outs,):
            raise GraphError(f"the bias must have shape {(outs,)}, not {bias.shape}")
        return Spec(self._correlation(x.shape, weight.shape).shapes[self.target], x.dtype)

    def define(self, ctx: Context, x: Operand, weight: Operand, bias: Operand | None) -> Value:
        y = self._correlation(x.shape, weight.shape).define({self.source: x, WEIGHT: weight})
        return y if bias is None else y + bias.reshape(-1, *[1] * self.axes)

    def vjp(
        self, ctx: Context, grad: Operand, x: Operand, weight: Operand, bias: Operand | None
    ) -> list[Value]:
        correlation = self._correlation(x.shape, weight.shape)
        planes = grad.reshape(self._planes(grad.shape))
        grads = correlation.gradients({self.source: x, WEIGHT: weight}, grad)
        return [*grads, planes.sum(2).sum(0)]

    def _planes(self, shape: Shape) -> Shape:
        """(batch, channels, the elements of a plane)"""
        channels = -self.axes - 1
        return prod(shape[:channels]), shape[channels], prod(shape[-self.axes :])

    def forward(self, ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight = ctx.contiguous(x), ctx.contiguous(weight)
        ctx.save(x if ctx.needs[1] else None, weight if ctx.needs[0] else None)
        correlation = self._correlation(x.shape, weight.shape)
        known = {self.source: x, WEIGHT: weight}
        if bias is None or self.target == OUTPUT:
            return correlation.launch(ctx, known, bias and ctx.contiguous(bias))
        y, column = correlation.launch(ctx, known), (*bias.shape, *[1] * self.axes)
        return ctx.map("add", ctx.output(), y, ctx.reshape(bias, column))

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved
        grad = ctx.contiguous(grad)
        correlation = self._correlation(ctx.inputs[0].shape, ctx.inputs[1].shape)
        dx = dweight = dbias = None
        # The weight's gradient comes first, so that a compiled step can reuse x's memory for dx.
        if ctx.needs[1]:
            dweight = correlation.launch(ctx, {self.target: grad, self.source: x})
        if ctx.needs[0]:
            dx = correlation.launch(ctx, {self.target: grad, WEIGHT: weight})
        # One reduction over the batch and the planes would need a transposed copy.
        if ctx.needs[2]:
            shape = self._planes(grad.shape)
            sums = reduce(ctx, ctx.reshape(grad, shape), (2,), shape[:2])
            dbias = reduce(ctx, sums, (0,), shape[1:2])
        return dx, dweight, dbias


class ConvTranspose(Conv):
    family, weight_channels = "conv_transpose", "in_channels, out_channels / groups"
    source, target = OUTPUT, INPUT

    def __init__(
        self, axes: int, stride: Any, padding: Any, output_padding: Any, groups: Any, dilation: Any
    ) -> None:
        super().__init__(axes, stride, padding, dilation, groups)
        what = f"{self.name}: output_padding"
        self.output_padding = check_sizes(output_padding, axes, what, least=0)
        if any(
            n >= max(steps) for n, *steps in zip(self.output_padding, self.stride, self.dilation)
        ):
            raise GraphError(
                f"{what} {self.output_padding} must be smaller than the stride {self.stride} or "
                f"the dilation {self.dilation}"
            )

    def _channels(self, weight: Shape) -> tuple[int, int]:
        return weight[0], weight[1] * self.groups

    def _result_size(self, x: Shape, window: Window) -> Shape:
        covered = [
            (n - 1) * axis.stride + axis.extent + extra
            for n, axis, extra in zip(x[-self.axes :], window, self.output_padding)
        ]
        check_shape((*x[: -self.axes], *covered), "the result with its padding")
        sizes = tuple([n - 2 * pad for n, pad in zip(covered, self.padding)])
        if min(sizes) < 1:
            raise GraphError(
                f"x of shape {x} spreads over {tuple(covered)}, and padding {self.padding} on "
                "both sides leaves nothing of that"
            )
        return sizes


def _normal(rng: np.random.Generator) -> Callable[..., np.ndarray]:
    return lambda *shape: rng.normal(size=shape)


def _image_samples(rng: np.random.Generator) -> Iterator[Sample]:
    normal = _normal(rng)
    yield Sample(normal(2, 3, 5, 4), normal(4, 3, 3, 3), normal(4), padding=1)
    yield Sample(normal(3, 2, 7, 6), normal(17, 2, 1, 1), stride=2)
    yield Sample(normal(2, 4, 7, 5), normal(6, 2, 3, 2), normal(6), (2, 1), (0, 2), (1, 3), 2)
    yield Sample(normal(2, 9, 4, 3), normal(9, 1, 3, 3), padding=1, stride=(1, 2), groups=9)
    yield Sample(normal(2, 4, 5), normal(3, 2, 3, 2), normal(3), padding="same", dilation=(1, 2))
    yield Sample(normal(0, 2, 3, 3), normal(3, 2, 2, 2), normal(3), padding="valid")


def _sequence_samples(rng: np.random.Generator) -> Iterator[Sample]:
    normal = _normal(rng)
    yield Sample(normal(2, 4, 9), normal(6, 2, 3), normal(6), 2, 3, (2,), 2)
    yield Sample(normal(2, 5), normal(3, 2, 3), padding="same")
    yield Sample(normal(0, 2, 3), normal(3, 2, 2), normal(3))


def _transposed_image_samples(rng: np.random.Generator) -> Iterator[Sample]:
    normal = _normal(rng)
    yield Sample(normal(2, 3, 3, 2), normal(3, 2, 3, 3), normal(2), 2, 1, 1)
    yield Sample(normal(2, 4, 2, 3), normal(4, 3, 1, 2), None, (3, 1), (0, 2), (1, 2), 2, (1, 3))
    yield Sample(normal(2, 2, 3), normal(2, 1, 2, 2), normal(2), groups=2)
    yield Sample(normal(0, 2, 3, 3), normal(2, 3, 2, 2), normal(3))


def _transposed_sequence_samples(rng: np.random.Generator) -> Iterator[Sample]:
    normal = _normal(rng)
    yield Sample(normal(2, 4, 5), normal(4, 3, 3), normal(6), 2, 1, 1, 2, 2)
    yield Sample(normal(0, 2, 3), normal(2, 3, 2))


@register(_image_samples, functional("conv2d"), tolerance="accumulating")
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    """Slides `weight` (out_channels, in_channels / groups, height, width) over `x` (batch,
    in_channels, height, width). `stride`, `padding` and `dilation` are one number or two, and
    `padding` may also be "same" or "valid"."""
    return apply(Conv(2, stride, padding, dilation, groups), x, weight, bias, optional=(2,))


@register(_sequence_samples, functional("conv1d"), tolerance="accumulating")
def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    """`conv2d` for `x` (batch, in_channels, length)."""
    return apply(Conv(1, stride, padding, dilation, groups), x, weight, bias, optional=(2,))


@register(_transposed_image_samples, functional("conv_transpose2d"), tolerance="accumulating")
def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    """The gradient of `conv2d` for its input, with `weight` (in_channels, out_channels / groups,
    height, width). `padding` trims both sides of the result, and `output_padding` adds to one."""
    op = ConvTranspose(2, stride, padding, output_padding, groups, dilation)
    return apply(op, x, weight, bias, optional=(2,))


@register(_transposed_sequence_samples, functional("conv_transpose1d"), tolerance="accumulating")
def conv_transpose1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    """`conv_transpose2d` for `x` (batch, in_channels, length)."""
    op = ConvTranspose(1, stride, padding, output_padding, groups, dilation)
    return apply(op, x, weight, bias, optional=(2,))
