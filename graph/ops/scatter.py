"""A copy of an array, with values assigned or added at indices along one axis."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import backpropagate
from graph.core.expansion import Operand, evaluate, full
from graph.core.leaves import apply
from graph.core.op import Gradients, Op, result_type
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_int
from graph.ops.common import axis_of, resized, three_axes
from graph.ops.gather import check_indices_fit, take_along_axis
from graph.ops.selection import where
from graph.ops.slicing import arange
from graph.ops.view import broadcast_to

__all__ = ["scatter", "scatter_add"]


def _corner(x: Tensor, shape: Shape) -> Tensor:
    """At most `shape` of x, from the start of each axis. The shapes line up at their ends."""
    for axis, n in enumerate(shape[len(shape) - x.ndim :]):
        x = x.narrow(axis, 0, min(n, x.shape[axis]))
    return x


def _corner_of(x: Operand, shape: Shape) -> Value:
    """`_corner` for a gradient rule."""
    return x[tuple(slice(n) for n in shape[len(shape) - x.ndim :])]


class ScatterAdd(Op):
    name = "scatter_add"
    numbers, tensors = True, (0, 1)

    def __init__(self, axis: int) -> None:
        self.axis = check_int(axis, f"{self.name}: axis")

    def has_gradient(self, position: int) -> bool:
        return position != 1

    def infer(self, x: Tensor, indices: Tensor, values: Tensor | float) -> Spec:
        check_indices_fit(indices, x)
        region = resized(indices.shape, axis_of(self.axis, x.shape), 0)
        if any(m > n for m, n in zip(region, x.shape)):
            raise GraphError(
                f"indices {indices.shape} are larger than x {x.shape} outside axis {self.axis}"
            )
        shape = values.shape if isinstance(values, Tensor) else ()
        sizes = zip(shape[::-1], indices.shape[::-1])
        if len(shape) > x.ndim or any(m != 1 and m < n for m, n in sizes):
            raise GraphError(f"values {shape} do not cover indices {indices.shape}")
        return Spec(x.shape, result_type(x, values))

    def forward(self, ctx: Context, x: Tensor, indices: Tensor, values: Tensor | float) -> Tensor:
        ctx.save(indices)
        axis, dtype = axis_of(self.axis, x.shape), ctx.spec.dtype
        out = ctx.copy(ctx.empty(x.shape, INT64 if dtype == BOOL else dtype), x)
        if isinstance(values, Tensor):
            values = ctx.cast(_corner(values, indices.shape), out.dtype)
        else:
            values = ctx.full((), out.dtype, values)
        region = _corner(out, resized(indices.shape, axis, x.shape[axis]))
        dense = ctx.contiguous(region)
        operands = dense, indices, values.broadcast(indices.shape)
        self._launch(ctx, *(three_axes(ctx, t, axis) for t in operands))
        if dense is not region:
            ctx.copy(region, dense)
        return ctx.cast(out, dtype)

    def _launch(self, ctx: Context, out: Tensor, indices: Tensor, values: Tensor) -> None:
        ctx.launch("gather_grad", (out,), (indices, values), ())

    def backward(self, ctx: Context, grad: Tensor) -> Gradients:
        # The rule reads only the specs of x and of the values, so forward saved neither.
        x, _, values = (full(*it, 0) if isinstance(it, Spec) else it for it in ctx.inputs)
        rule = self.vjp(ctx, Operand(grad), x, Operand(*ctx.saved), values)
        wanted = {i: value for i, value in enumerate(rule) if value is not None}
        results = dict(zip(wanted, evaluate(ctx, list(wanted.values()))))
        return [results.get(position) for position in range(3)]

    def vjp(
        self, ctx: Context, grad: Operand, x: Operand, indices: Operand, values: Operand | float
    ) -> tuple[Value | None, ...]:
        dx = self._passed_on(grad, indices) if ctx.needs[0] else None
        if not (ctx.needs[2] and isinstance(values, Operand)):
            return dx, None, None
        axis = axis_of(self.axis, x.shape)
        region = resized(indices.shape, axis, x.shape[axis])
        picked = take_along_axis(_corner_of(grad, region), indices, axis)
        written = broadcast_to(_corner_of(values, indices.shape), indices.shape).astype(grad.dtype)
        return dx, None, *backpropagate([written], [self._kept(picked, indices, region)], [values])

    def _passed_on(self, grad: Operand, indices: Operand) -> Value:
        """The gradient of x."""
        return grad

    def _kept(self, picked: Value, indices: Operand, region: Shape) -> Value:
        """The gradients at the indices, with zero for a value that the result does not keep."""
        return picked


class Scatter(ScatterAdd):
    name = "scatter"

    def _launch(self, ctx: Context, out: Tensor, indices: Tensor, values: Tensor) -> None:
        ctx.launch("scatter", (out,), (indices, values), (True,))

    def _passed_on(self, grad: Operand, indices: Operand) -> Value:
        return apply(self, grad, indices, 0)

    def _kept(self, picked: Value, indices: Operand, region: Shape) -> Value:
        axis = axis_of(self.axis, region)
        count = indices.shape[axis]
        order = arange(count).reshape(resized((1,) * len(region), axis, count))
        last_writer = apply(self, full(region, INT64, 0), indices, order)
        return where(take_along_axis(last_writer, indices, axis) == order, picked, 0)


def _scatter_samples(rng: np.random.Generator) -> Iterator[Sample]:
    def distinct(shape: Shape, axis: int, count: int) -> np.ndarray:
        return rng.random(shape).argsort(axis).take(range(count), axis)

    yield Sample(rng.normal(size=(3, 7)), -1, distinct((3, 7), 1, 4), rng.normal(size=(3, 4)))
    yield Sample(rng.normal(size=(2, 5, 3)), 1, distinct((2, 5, 3), 1, 2) - 5, rng.normal(size=3))
    yield Sample(rng.normal(size=(3, 5)), 0, distinct((3, 4), 0, 1), rng.normal(size=(2, 5)))
    yield Sample(rng.normal(size=(3, 5)), 1, rng.integers(0, 5, (3, 2)), 0.5)
    yield Sample(rng.normal(size=(3, 5)), 1, np.zeros((3, 0), int), rng.normal(size=(3, 0)))
    yield Sample(rng.integers(2**60, size=5), 0, distinct((5,), 0, 3), rng.integers(2**60, size=3))
    yield Sample(rng.random((3, 5)) < 0.5, 1, distinct((3, 5), 1, 5), rng.random((3, 5)) < 0.5)


def _scatter_add_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _scatter_samples(rng)
    yield Sample(rng.normal(size=(2, 3)), 1, rng.integers(0, 3, (2, 11)), rng.normal(size=(2, 11)))
    yield Sample(np.zeros(3, int), 0, rng.integers(0, 3, 19), 1)


def _twin(name: str) -> Any:
    def twin(torch: Any, x: Any, axis: int, indices: Any, values: Any) -> Any:
        values = torch.as_tensor(values, dtype=x.dtype)
        # PyTorch does not broadcast values, and has no gradient for ones that it must cut.
        corner = tuple(slice(n) for n in indices.shape[indices.ndim - values.ndim :])
        values = values[corner].expand(indices.shape)
        return getattr(torch, name)(x, axis, indices % x.shape[axis], values)

    return twin


@register(
    _scatter_samples,
    _twin("scatter"),
    tolerance="accumulating",
    differs="Of values with the same index the last is kept, and only it has a gradient.",
)
def scatter(x: Any, axis: int, indices: Any, values: Any) -> Value:
    """As PyTorch's: a copy of x in which, for axis 1, `out[i, indices[i, j]] = values[i, j]`.

    The indices have the rank of x and do not broadcast. The values may, and may be a number. A
    negative index counts from the end, and of equal indices the last wins.
    """
    return apply(Scatter(axis), x, indices, values)


@register(_scatter_add_samples, _twin("scatter_add"), tolerance="accumulating")
def scatter_add(x: Any, axis: int, indices: Any, values: Any) -> Value:
    """`scatter` with `+=`. Values with the same index are added in their order."""
    return apply(ScatterAdd(axis), x, indices, values)
