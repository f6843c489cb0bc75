"""Sorts, and the largest and smallest values along an axis. One kernel finds their positions, and
`take_along_axis` then gives the values and their gradients."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graph.core.context import Context
from graph.core.leaves import apply, as_value
from graph.core.op import Op
from graph.core.registry import Sample, register
from graph.core.value import Size, Value
from graph.engines.dtypes import BOOL, INT64
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_bool, check_count, check_int
from graph.ops.common import along_axis, axis_of, resized, three_axes
from graph.ops.gather import take_along_axis
from graph.ops.reduction import Reduction
from graph.ops.samples import shuffled_grid

__all__ = ["argmax", "argmin", "argsort", "sort", "topk"]


def _first_positions(
    ctx: Context, lines: Tensor, k: int, descending: bool, nan_first: bool
) -> Tensor:
    """The first k positions that sort (outer, n, inner) along n, shaped as the op's result."""
    if lines.dtype == BOOL:
        lines = ctx.cast(lines, INT64)
    positions = ctx.empty(resized(lines.shape, 1, k), INT64)
    ctx.launch("sort", (positions,), (lines,), (descending, nan_first))
    return ctx.reshape(positions, ctx.spec.shape)


class SortedPositions(Op):
    """The positions that sort an axis, or only the first `k` of them. NaN is the largest value."""

    numbers, tensors = True, (0,)
    differentiable = False

    def __init__(self, name: str, axis: int, descending: bool) -> None:
        self.name, self.axis, self.descending = name, check_int(axis, f"{name}: axis"), descending

    def infer(self, x: Tensor, k: int | None) -> Spec:
        axis = axis_of(self.axis, x.shape)
        n = x.shape[axis]
        if k is not None and not 0 <= check_int(k, "k") <= n:
            raise GraphError(f"k is {k}, and axis {self.axis} of shape {x.shape} has {n} values")
        return Spec(resized(x.shape, axis, n if k is None else k), INT64)

    def forward(self, ctx: Context, x: Tensor, k: int | None) -> Tensor:
        axis = axis_of(self.axis, x.shape)
        lines, count = three_axes(ctx, x, axis), ctx.spec.shape[axis]
        return _first_positions(ctx, lines, count, self.descending, nan_first=self.descending)


class ArgMax(Reduction):
    name, descending = "argmax", True
    differentiable = False

    def __init__(self, axis: int | None, keepdims: bool) -> None:
        super().__init__(None if axis is None else check_int(axis, f"{self.name}: axis"), keepdims)

    def infer(self, x: Tensor) -> Spec:
        self.check_has_values(x.shape)
        return Spec(self.reduced_shape(x.shape), INT64)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        if self.axis is None:
            lines = ctx.reshape(x, (1, x.size, 1))
        else:
            lines = three_axes(ctx, x, axis_of(self.axis, x.shape))
        return _first_positions(ctx, lines, 1, self.descending, nan_first=True)


class ArgMin(ArgMax):
    name, descending = "argmin", False


_distinct = partial(shuffled_grid, 1 / 16)


def _ties(rng: np.random.Generator, shape: Shape) -> Iterator[np.ndarray]:
    yield rng.integers(-2, 3, shape) * 2**61
    yield rng.random(shape) < 0.5


def _extreme_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(_distinct(rng, 3, 67), -1)
    yield Sample(_distinct(rng, 2, 9, 3), axis=1, keepdims=True)
    yield Sample(_distinct(rng, 3, 5))
    yield Sample(_distinct(rng, 3, 2), keepdims=True)
    yield Sample(_distinct(rng, 0, 3), axis=1)
    yield Sample(rng.normal(size=()))
    yield from (Sample(x, axis=0) for x in _ties(rng, (7, 3)))


def _extreme_twin(name: str) -> Any:
    def twin(torch: Any, x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
        return getattr(torch, name)(x.long() if x.dtype == torch.bool else x, axis, keepdims)

    return twin


@register(_extreme_samples, _extreme_twin("argmax"))
def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Value:
    """The position of the first NaN, or else of the first maximum. With no axis, it counts through
    the flattened array."""
    return apply(ArgMax(axis, keepdims), x)


@register(_extreme_samples, _extreme_twin("argmin"))
def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Value:
    """The position of the first NaN, or else of the first minimum. With no axis, it counts through
    the flattened array."""
    return apply(ArgMin(axis, keepdims), x)


def _sort_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(_distinct(rng, 2, 67))
    yield Sample(_distinct(rng, 2, 5, 3), axis=-2, descending=True)
    yield Sample(_distinct(rng, 3, 2), axis=None)
    yield Sample(_distinct(rng, 3, 0))
    yield from (Sample(x, 0, descending=True) for x in _ties(rng, (7, 3)))


def _sort_twin(torch: Any, x: Any, axis: int | None = -1, descending: bool = False) -> Any:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    return torch.sort(x, dim=axis, descending=descending, stable=True)


def _argsort(name: str, x: Value, axis: int, descending: bool) -> Value:
    op = SortedPositions(name, axis, check_bool(descending, f"{name}: descending"))
    return apply(op, x, None, optional=(1,))


@register(_sort_samples, lambda *args, **kwargs: _sort_twin(*args, **kwargs).indices)
def argsort(x: Any, axis: int | None = -1, descending: bool = False) -> Value:
    """The positions that `sort` takes its values from."""
    return _argsort("argsort", *along_axis("argsort", x, axis), descending)


@register(_sort_samples, lambda *args, **kwargs: _sort_twin(*args, **kwargs).values)
def sort(x: Any, axis: int | None = -1, descending: bool = False) -> Value:
    """The values in order, as NumPy's. Equal values keep their order, and NaN is the largest. An
    axis of None flattens x first."""
    x, axis = along_axis("sort", x, axis)
    return take_along_axis(x, _argsort("sort", x, axis, descending), axis)


class TopK(NamedTuple):
    values: Value
    indices: Value


def _topk_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(_distinct(rng, 2, 71), 3)
    yield Sample(_distinct(rng, 2, 5, 3), 2, axis=1, largest=False)
    yield Sample(_distinct(rng, 4), 4)
    yield Sample(_distinct(rng, 3, 2), 0)
    yield Sample(rng.permutation(21).reshape(7, 3) * 2**58, 2, 0)


def _topk_twin(torch: Any, x: Any, k: int, axis: int = -1, largest: bool = True) -> Any:
    return tuple(torch.topk(x, k, axis, largest))


@register(_topk_samples, _topk_twin)
def topk(x: Any, k: int | Size, axis: int = -1, largest: bool = True) -> TopK:
    """The k largest values along an axis, from the largest down, and their positions; or the k
    smallest, from the smallest up. Equal values keep their order, and NaN is the largest."""
    x, count = as_value(x, "topk"), k if isinstance(k, Size) else check_count(k, "topk: k", 0)
    op = SortedPositions("topk", axis, check_bool(largest, "topk: largest"))
    indices = apply(op, x, count)
    return TopK(take_along_axis(x, indices, axis), indices)
