"""Normalisations of the last axis, or of the last few."""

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
from graph.engines.dtypes import widened
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.ops.arguments import check_count, check_nonnegative
from graph.ops.common import flattened
from graph.ops.power import rsqrt

__all__ = ["layer_norm", "rms_norm"]


class LayerNorm(Composite):
    name, center = "layer_norm", 1
    floats = (0, 1, 2)
    narrow = True
    kernels = ("norm", "norm_grad")

    def __init__(self, eps: float | None, normalized_shape: Any) -> None:
        self.eps, self.last_sizes = eps, None
        if normalized_shape is not None:
            what = f"{self.name}: normalized_shape"
            several = isinstance(normalized_shape, tuple | list) and len(normalized_shape)
            sizes = normalized_shape if several else (normalized_shape,)
            self.last_sizes = tuple(check_count(n, what, least=0) for n in sizes)
        self.axes = len(self.last_sizes) if self.last_sizes else 1

    def infer(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Spec:
        if not x.shape:
            raise GraphError("it normalises the last axis, and x has shape ()")
        last = x.shape[-self.axes :]
        if self.last_sizes not in (None, last):
            raise GraphError(
                f"x has shape {x.shape}, which does not end in normalized_shape {self.last_sizes}"
            )
        for what, given in (("weight", weight), ("bias", bias)):
            if given is not None and given.shape != last:
                raise GraphError(
                    f"x has shape {x.shape}, so the {what} must have shape {last}, "
                    f"not {given.shape}"
                )
        return Spec(x.shape, self.stored_type((x, weight, bias)))

    def _eps(self, dtype: np.dtype) -> float:
        return float(np.finfo(widened(dtype)).eps) if self.eps is None else self.eps

    def _rows(self, ctx: Context, x: Tensor) -> Tensor:
        shape = prod(x.shape[: -self.axes]), prod(x.shape[-self.axes :])
        return ctx.reshape(ctx.contiguous(x), shape)

    def define(
        self, ctx: Context, x: Operand, weight: Operand | None, bias: Operand | None
    ) -> Value:
        axes = tuple(range(-self.axes, 0))
        y = x - x.mean(axes, keepdims=True) if self.center else x
        y = y * rsqrt((y * y).mean(axes, keepdims=True) + self._eps(x.dtype))
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    def forward(
        self, ctx: Context, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        x = self._rows(ctx, x)
        weight, bias = [None if t is None else flattened(ctx, t) for t in (weight, bias)]
        y, stats = ctx.empty(x.shape, ctx.spec.dtype), ctx.empty((x.shape[0], 2), widened(x.dtype))
        ctx.launch("norm", (y, stats), (x, weight, bias), (self._eps(x.dtype), self.center))
        ctx.save(x, weight if ctx.needs[0] else None, stats)
        return ctx.reshape(y, ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, stats = ctx.saved
        ins = self._rows(ctx, grad), x, weight, stats, None
        shapes = x.shape, x.shape[1:], x.shape[1:]
        outs = [
            ctx.empty(shape, spec.dtype) if needed else None
            for needed, spec, shape in zip(ctx.needs, ctx.inputs, shapes)
        ]
        ctx.launch("norm_grad", tuple(outs), ins, (self.center,))
        return tuple(out and ctx.reshape(out, spec.shape) for out, spec in zip(outs, ctx.inputs))


class RmsNorm(LayerNorm):
    name, center = "rms_norm", 0


def _rms_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(2, 3, 19)), rng.normal(size=19))
    yield Sample(rng.normal(size=(35, 5)), rng.normal(size=5), eps=0.1)
    yield Sample(rng.normal(size=7), eps=1e-6)
    yield Sample(rng.normal(size=(0, 3)), rng.normal(size=3))
    yield Sample(rng.normal(size=(2, 3, 2)), rng.normal(size=(3, 2)), normalized_shape=(3, 2))


def _layer_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _rms_samples(rng)
    yield Sample(rng.normal(size=(2, 3, 11)), rng.normal(size=11), rng.normal(size=11))
    yield Sample(rng.normal(size=(3, 8)), None, rng.normal(size=8))


def _twin(function: str) -> Any:
    def twin(torch: Any, x: Any, *args: Any, **options: Any) -> Any:
        shape = options.pop("normalized_shape", x.shape[-1:])
        return getattr(torch.nn.functional, function)(x, shape, *args, **options)

    return twin


@register(_layer_samples, _twin("layer_norm"), tolerance="accumulating")
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, normalized_shape: Any = None
) -> Value:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis, or over the last axes
    whose sizes are `normalized_shape`."""
    op = LayerNorm(check_nonnegative(eps, "layer_norm: eps"), normalized_shape)
    return apply(op, x, weight, bias, optional=(1, 2))


@register(_rms_samples, _twin("rms_norm"), tolerance="accumulating")
def rms_norm(
    x: Any, weight: Any = None, eps: float | None = None, *, normalized_shape: Any = None
) -> Value:
    """x / sqrt(mean(x * x) + eps) * weight, over the same axes as `layer_norm`. As in PyTorch,
    `eps` defaults to the dtype's machine epsilon, and for bfloat16 to that of float32."""
    op = RmsNorm(None if eps is None else check_nonnegative(eps, "rms_norm: eps"), normalized_shape)
    return apply(op, x, weight, None, optional=(1, 2))
