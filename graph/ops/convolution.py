"""Two-dimensional convolution."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_count, check_pair
from graph.ops.common import reduce
from graph.ops.window import WindowAxis, check_images, result_size, unfold

__all__ = ["conv2d"]


def _batched(ctx: Context, x: Tensor) -> Tensor:
    return ctx.reshape(x, (prod(x.shape[:-3]), *x.shape[-3:]))


class Conv2d(Composite):
    name = "conv2d"
    floats = (0, 1, 2)
    kernels = ("conv2d", "conv2d_dx", "conv2d_dw")

    def __init__(self, stride: Any, padding: Any, dilation: Any, groups: Any) -> None:
        self.stride = check_pair(stride, "conv2d: stride")
        self.dilation = check_pair(dilation, "conv2d: dilation")
        self.groups = check_count(groups, "conv2d: groups")
        if isinstance(padding, str) and padding not in ("same", "valid"):
            raise GraphError(f"conv2d: padding is numbers, 'same' or 'valid', not {padding!r}")
        self.same = isinstance(padding, str) and padding == "same"
        self.padding = check_pair(
            0 if isinstance(padding, str) else padding, "conv2d: padding", least=0
        )
        if self.same and self.stride != (1, 1):
            raise GraphError(f"conv2d: padding='same' needs a stride of 1, not {stride!r}")

    def _window(self, weight: Shape) -> Iterator[WindowAxis]:
        for size, stride, pad, dilation in zip(
            weight[2:], self.stride, self.padding, self.dilation
        ):
            total = (size - 1) * dilation if self.same else 2 * pad
            yield WindowAxis(size, stride, total // 2, total - total // 2, dilation)

    def _params(self, weight: Shape) -> tuple[int, ...]:
        down, across = self._window(weight)
        return *self.stride, down.before, across.before, *self.dilation, self.groups

    def infer(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Spec:
        check_images(x.shape)
        if weight.ndim != 4 or 0 in weight.shape:
            raise GraphError(
                "the weight must be (out_channels, in_channels / groups, height, width) and not "
                f"empty, but has shape {weight.shape}"
            )
        outs, ins = weight.shape[0], weight.shape[1] * self.groups
        if outs % self.groups:
            raise GraphError(f"groups={self.groups} does not divide the {outs} output channels")
        if x.shape[-3] != ins:
            raise GraphError(
                f"a weight of shape {weight.shape} with groups={self.groups} takes {ins} "
                f"channels, but x has shape {x.shape}, with {x.shape[-3]}"
            )
        if bias is not None and bias.shape != (outs,):
            raise GraphError(f"the bias must have shape {(outs,)}, not {bias.shape}")
        down, across = self._window(weight.shape)
        return Spec((*x.shape[:-3], outs, *result_size(x.shape, down, across)), x.dtype)

    def define(self, ctx: Context, x: Operand, weight: Operand, bias: Operand | None) -> Value:
        down, across = self._window(weight.shape)
        height, width = result_size(x.shape, down, across)
        patches = unfold(x, down.taps(x.shape[-2], height), across.taps(x.shape[-1], width), 0)
        outs, terms = weight.shape[0], prod(weight.shape[1:])
        patches = patches.reshape(prod(x.shape[:-3]), self.groups, terms, height * width)
        y = weight.reshape(self.groups, outs // self.groups, terms) @ patches
        y = y.reshape((*x.shape[:-3], outs, height, width))
        return y if bias is None else y + bias[:, None, None]

    def forward(self, ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight, y = _batched(ctx, ctx.contiguous(x)), ctx.contiguous(weight), ctx.output()
        ins = x, weight, None if bias is None else ctx.contiguous(bias)
        ctx.launch("conv2d", (_batched(ctx, y),), ins, self._params(weight.shape))
        ctx.save(x if ctx.needs[1] else None, weight if ctx.needs[0] else None)
        return y

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved
        grad, params = _batched(ctx, ctx.contiguous(grad)), self._params(ctx.inputs[1].shape)
        dx = dweight = dbias = None
        # The weight's gradient comes first, so that a compiled step can reuse x's memory for dx.
        if ctx.needs[1]:
            dweight = ctx.empty(*ctx.inputs[1])
            ctx.launch("conv2d_dw", (dweight,), (grad, x), params)
        if ctx.needs[0]:
            dx = ctx.empty(*ctx.inputs[0])
            ctx.launch("conv2d_dx", (_batched(ctx, dx),), (grad, weight), params)
        # One reduction over axes (0, 2, 3) would need a transposed copy, so this takes two.
        if ctx.needs[2]:
            dbias = reduce(ctx, reduce(ctx, grad, (2, 3), grad.shape[:2]), (0,), grad.shape[1:2])
        return dx, dweight, dbias


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    def normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape)

    yield Sample(normal(2, 3, 5, 4), normal(4, 3, 3, 3), normal(4), padding=1)
    yield Sample(normal(3, 2, 7, 6), normal(17, 2, 1, 1), stride=2)
    yield Sample(normal(2, 4, 7, 5), normal(6, 2, 3, 2), normal(6), (2, 1), (0, 2), (1, 3), 2)
    yield Sample(normal(2, 9, 4, 3), normal(9, 1, 3, 3), padding=1, stride=(1, 2), groups=9)
    yield Sample(normal(2, 4, 5), normal(3, 2, 3, 2), normal(3), padding="same", dilation=(1, 2))
    yield Sample(normal(0, 2, 3, 3), normal(3, 2, 2, 2), normal(3), padding="valid")


def _twin(torch: Any, *args: Any, **options: Any) -> Any:
    return torch.nn.functional.conv2d(*args, **options)


@register(_samples, _twin, tolerance="accumulating")
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    """WindowAxiss `weight` (out_channels, in_channels / groups, height, width) over `x` (batch,
    in_channels, height, width). `stride`, `padding` and `dilation` are one number or two, and
    `padding` may also be "same" or "valid"."""
    return apply(Conv2d(stride, padding, dilation, groups), x, weight, bias, optional=(2,))
