"""Resizing sequences, images and volumes, one axis at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand, evaluate
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Size, Value
from graph.engines.dtypes import FLOAT32, FLOAT64, INT64
from graph.engines.errors import GraphError
from graph.engines.program import Program
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_bool, check_choice, check_count, check_float, per_axis
from graph.ops.common import around
from graph.ops.samples import functional
from graph.ops.selection import maximum, minimum
from graph.ops.slicing import arange
from graph.ops.take import SliceGradients, take, take_slices
from graph.ops.view import Sized

__all__ = ["interpolate"]

_SPATIAL_AXES = {"nearest": (1, 2, 3), "linear": (1,), "bilinear": (2,), "trilinear": (3,)}


class _AxisResize(NamedTuple):
    """Along one axis, an element of the result is the sum over the taps of x[index] * weight."""

    axis: int
    before: Shape
    after: Shape
    indices: list[Any]
    weights: list[Any]
    """Each broadcasts along the axis. There are none if the one tap is a plain copy."""


class Interpolate(Sized, Composite):
    """Any operands after x are the result's spatial sizes."""

    name = "interpolate"
    floats, narrow = (0,), False

    def __init__(self, mode: str, factors: Sequence[float], align_corners: bool) -> None:
        self.mode, self.factors, self.align_corners = mode, factors, align_corners

    def _factors(self, shape: Shape) -> Sequence[float]:
        return per_axis(self.factors, len(shape) - 2, "scale_factor")

    def _result_shape(self, shape: Shape, sizes: Sequence[int]) -> Shape:
        if sizes:
            sizes = [check_count(n, "size") for n in per_axis(sizes, len(shape) - 2, "size")]
            return (*shape[:2], *sizes)
        scaled = [n * factor for n, factor in zip(shape[2:], self._factors(shape))]
        if not all(1 <= n < 2**31 for n in scaled):
            raise GraphError(
                f"x has shape {shape}, so scale_factor gives the sizes {scaled}, and each must be "
                "at least 1 and below 2**31"
            )
        return (*shape[:2], *map(int, scaled))

    def infer(self, x: Tensor, *sizes: Any) -> Spec:
        counts = _SPATIAL_AXES[self.mode]
        if x.ndim - 2 not in counts:
            raise GraphError(
                f"with mode {self.mode!r}, x must be (batch, channels) and then "
                f"{' or '.join(map(str, counts))} axes to resize, not shape {x.shape}"
            )
        if 0 in x.shape[2:]:
            raise GraphError(f"x has shape {x.shape}, and an axis to resize may not be empty")
        return Spec(self._result_shape(x.shape, sizes), x.dtype)

    def _spacing(self, result: Shape, axis: int, old: int) -> float:
        """The distance in x between neighbours in the result. As in PyTorch, it is 1 / scale_factor
        if that is given, except at the sizes for which PyTorch's kernels have a shortcut."""
        new = result[axis]
        if self.mode == "nearest":
            by_size = len(result) == 4 and new in (old, 2 * old)
        else:
            by_size = new == old
        return old / new if by_size or not self.factors else 1 / self._factors(result)[axis - 2]

    def _steps(self, x: Spec, result: Shape) -> Iterator[_AxisResize]:
        """The last axis goes first, so that the others move long rows."""
        before = x.shape
        for axis in range(len(result) - 1, 1, -1):
            old, new = before[axis], result[axis]
            spacing = self._spacing(result, axis, old)
            if new == old and spacing == 1:
                continue
            after = (*before[:axis], new, *before[axis + 1 :])
            if self.mode == "nearest":
                yield _AxisResize(axis, before, after, [_nearest(old, new, spacing)], [])
            else:
                indices, weights = self._neighbours(old, new, spacing)
                column = (new, *[1] * (len(result) - axis - 1))
                weights = [weight.astype(x.dtype).reshape(column) for weight in weights]
                yield _AxisResize(axis, before, after, indices, weights)
            before = after

    def _neighbours(self, old: int, new: int, spacing: float) -> tuple[list[Value], list[Value]]:
        """The indices on either side of each new element, and their weights."""
        i = arange(new).astype(FLOAT64)
        if self.align_corners:
            position = i * ((old - 1) / max(new - 1, 1))
        else:
            position = maximum((i + 0.5) * spacing - 0.5, 0)
        left = minimum(position.astype(INT64), old - 1)
        share = minimum(position - left, 1)
        return [left, minimum(left + 1, old - 1)], [1 - share, share]

    def define(self, ctx: Context, x: Operand, *sizes: int) -> Value:
        y: Value = x
        for step in self._steps(x.spec, self._result_shape(x.shape, sizes)):
            taps = [take(y, indices, step.axis) for indices in step.indices]
            y = taps[0] * step.weights[0] + taps[1] * step.weights[1] if step.weights else taps[0]
        return y

    def _tables(self, ctx: Context, step: _AxisResize) -> tuple[list[Tensor], list[Tensor]]:
        """The step's indices and weights. They are small, so backward makes them again."""
        tables = evaluate(ctx, [*step.indices, *step.weights])
        return tables[: len(step.indices)], tables[len(step.indices) :]

    def forward(self, ctx: Context, x: Tensor, *sizes: int) -> Tensor:
        for step in self._steps(x.spec, ctx.spec.shape):
            indices, weights = self._tables(ctx, step)
            layout = around(step.before, step.axis, step.axis + 1)
            taps = [take_slices(ctx, x, layout, at, step.after) for at in indices]
            x = taps[0]
            if weights:
                ctx.launch("map", (x,), (*taps, *weights), (_weighted_sum(x.dtype),))
        return x

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        for step in reversed([*self._steps(ctx.inputs[0], grad.shape)]):
            indices, weights = self._tables(ctx, step)
            layout = around(step.before, step.axis, step.axis + 1)
            total = ctx.full(step.before, grad.dtype, 0)
            for at, weight in zip_longest(indices, weights):
                part = ctx.map("multiply", ctx.empty(*grad.spec), grad, weight) if weight else grad
                SliceGradients(total.spec, layout, at, part).add_to(ctx, total)
                del part
            grad = total
        return (grad,)


@cache
def _weighted_sum(dtype: np.dtype) -> Program:
    """a * weight_a + b * weight_b"""
    steps = ("multiply", (0, 2)), ("multiply", (1, 3)), ("add", (4, 5))
    return Program(dtype, 4, (), steps, (6,))


def _nearest(old: int, new: int, spacing: float) -> Value:
    """PyTorch rounds the product to float32 whatever the dtype, which decides some indices."""
    position = arange(new).astype(FLOAT32) * spacing
    return minimum(position.astype(INT64), old - 1)


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(2, 2, 3, 2)), scale_factor=2)
    yield Sample(rng.normal(size=(2, 1, 5, 3)), (3, 7))
    yield Sample(rng.normal(size=(2, 2, 3, 5)), None, (1.7, 0.7), "bilinear")
    yield Sample(rng.normal(size=(2, 1, 3, 4)), (5, 1), mode="bilinear", align_corners=True)
    yield Sample(rng.normal(size=(2, 2, 3)), 7, mode="linear")
    yield Sample(rng.normal(size=(1, 1, 2, 3, 2)), 3, mode="trilinear")
    yield Sample(rng.normal(size=(0, 2, 3, 3)), 4, mode="bilinear")


def _listed(given: Any, what: str) -> list[Any]:
    parts = list(given) if isinstance(given, tuple | list) else [given]
    if not parts:
        raise GraphError(f"interpolate: {what} is empty")
    return parts


@register(_samples, functional("interpolate"), tolerance="accumulating")
def interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Value:
    """Resizes the axes after (batch, channels), to `size`, which may be symbolic, or by
    `scale_factor`. `mode` is "nearest", or "linear", "bilinear" or "trilinear" for one, two or
    three such axes."""
    check_choice(mode, _SPATIAL_AXES, "interpolate: mode")
    if (size is None) == (scale_factor is None):
        raise GraphError("interpolate: give either size or scale_factor")
    if align_corners is not None and mode == "nearest":
        raise GraphError("interpolate: align_corners has no meaning for mode 'nearest'")
    aligned = align_corners is not None and check_bool(align_corners, "interpolate: align_corners")
    sizes, factors = [], []
    if size is None:
        what = "interpolate: scale_factor"
        factors = [check_float(factor, what) for factor in _listed(scale_factor, "scale_factor")]
    else:
        what = "interpolate: size"
        sizes = [n if isinstance(n, Size) else check_count(n, what) for n in _listed(size, "size")]
    return apply(Interpolate(mode, factors, aligned), x, *sizes)
