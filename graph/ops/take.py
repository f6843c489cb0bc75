"""Taking whole slices along an axis, by an array of indices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.gradients import SparseGradient
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.arrays import as_array, has_own_dtype
from graph.engines.dtypes import BOOL, INT64, is_float
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_int
from graph.ops.common import around, axis_of
from graph.ops.gather import take_along_axis

__all__ = ["take"]


def _for_each_element(ctx: Context, indices: Tensor, sizes: Shape) -> Tensor:
    """A view of the indices as (outer, picks, inner), as the kernels want them."""
    return ctx.reshape(indices, (indices.size, 1)).broadcast((sizes[0], indices.size, sizes[2]))


def take_slices(ctx: Context, x: Tensor, sizes: Shape, indices: Tensor, shape: Shape) -> Tensor:
    """From x seen as `sizes` (outer, n, inner), the slices at `indices`, in the given shape."""
    indices = _for_each_element(ctx, indices, sizes)
    out = ctx.empty(indices.shape, x.dtype)
    ctx.launch("gather", (out,), (indices, ctx.reshape(x, sizes)), ())
    return ctx.reshape(out, shape)


class SliceGradients(SparseGradient):
    """The gradient of `take_slices`. Repeated indices add, in their order."""

    def __init__(self, spec: Spec, sizes: Shape, indices: Tensor, grad: Tensor) -> None:
        super().__init__(spec)
        self.sizes, self.indices, self.grad = sizes, indices, grad

    def add_to(self, ctx: Context, total: Tensor) -> None:
        indices = _for_each_element(ctx, self.indices, self.sizes)
        ins = indices, ctx.reshape(self.grad, indices.shape)
        ctx.launch("gather_grad", (ctx.reshape(total, self.sizes),), ins, ())


def check_indices(indices: Tensor) -> None:
    if indices.dtype == BOOL:
        raise GraphError(
            "the indices are bool, and a shape cannot depend on the values of a run-time mask: "
            "keep the shape with ops.where(mask, x, 0)"
        )
    if indices.dtype != INT64:
        raise GraphError(f"the indices must be integers, not {indices.dtype}")


def as_indices(given: Any, what: str) -> np.ndarray:
    """As an array. As in NumPy, an empty list counts as integers."""
    array = as_array(given, what)
    return array if array.size or has_own_dtype(given) else array.astype(INT64)


class Take(Composite):
    """The indices count through `count` neighbouring axes from `axis`, in row-major order, or
    with no axis through all of x."""

    narrow = True

    def __init__(self, name: str, axis: int | None, count: int = 1) -> None:
        self.name, self.axis, self.count = name, axis, count

    def _span(self, shape: Shape) -> tuple[int, int]:
        if self.axis is None:
            return 0, len(shape)
        start = axis_of(self.axis, shape)
        return start, start + self.count

    def _sizes(self, shape: Shape) -> Shape:
        return around(shape, *self._span(shape))

    def _result_shape(self, x: Shape, indices: Shape) -> Shape:
        start, stop = self._span(x)
        return (*x[:start], *indices, *x[stop:])

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, x: Tensor, indices: Tensor) -> Spec:
        check_indices(indices)
        return Spec(self._result_shape(x.shape, indices.shape), x.dtype)

    def define(self, ctx: Context, x: Operand, indices: Operand) -> Value:
        slices = x.reshape(self._sizes(x.shape))
        taken = take_along_axis(slices, indices.reshape(1, indices.size, 1), 1)
        return taken.reshape(self._result_shape(x.shape, indices.shape))

    def forward(self, ctx: Context, x: Tensor, indices: Tensor) -> Tensor:
        sizes = self._sizes(x.shape)
        if not sizes[0] * sizes[2]:
            # Gathering empty slices checks no index, so a gather from a dummy table does that.
            dummy = ctx.full((), INT64, 0).broadcast((sizes[1],))
            take_slices(ctx, dummy, (1, sizes[1], 1), indices, indices.shape)
        ctx.save(indices)
        numbers = ctx.cast(x, INT64) if x.dtype == BOOL else x
        return ctx.cast(take_slices(ctx, numbers, sizes, indices, ctx.spec.shape), x.dtype)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[SparseGradient | None]:
        x = ctx.inputs[0]
        if not is_float(x.dtype):
            return (None,)
        return (SliceGradients(x, self._sizes(x.shape), ctx.saved[0], grad),)


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5, 2)), rng.integers(-5, 5, (2, 7)), 1)
    yield Sample(rng.normal(size=(3, 5)), rng.integers(-15, 15, 4))
    yield Sample(rng.normal(size=(2, 3)), np.array(-1), axis=-1)
    yield Sample(rng.normal(size=(3, 2)), np.zeros((0, 2), int), 0)
    yield Sample(rng.normal(size=(3, 0)), np.array([2, 0]), 0)
    yield Sample(rng.integers(-(2**62), 2**62, (3, 2)), np.array([2, 2, 0]), 0)
    yield Sample(rng.random((2, 5)) < 0.5, np.array([4, 1]), 1)


def _twin(torch: Any, x: Any, indices: Any, axis: int | None = None) -> Any:
    return x.take(indices) if axis is None else x[(*[slice(None)] * (axis % x.ndim), indices)]


@register(_samples, _twin, tolerance="accumulating")
def take(x: Any, indices: Any, axis: int | None = None) -> Value:
    """As NumPy's: the slices of `x` at `indices` along an axis, or with no axis the elements of
    the flattened `x`. A negative index counts from the end."""
    if isinstance(indices, list | tuple):
        indices = as_indices(indices, "take: indices")
    return apply(Take("take", None if axis is None else check_int(axis, "take: axis")), x, indices)
