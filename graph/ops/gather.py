"""Gather along one axis, and scatter-add, which is its gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.gradients import SparseGradient, densify
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64, is_float, widened
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.common import axis_of, broadcast_shapes, resized, sum_to, three_axes, unbroadcast

__all__ = ["take_along_axis"]


def check_indices_fit(indices: Tensor, x: Tensor) -> None:
    if indices.dtype != INT64:
        raise GraphError(f"the indices must be integers, not {indices.dtype}")
    if indices.ndim != x.ndim:
        raise GraphError(f"indices {indices.shape} and x {x.shape} must have the same rank")


class Scattered(SparseGradient):
    """`grad` belongs at `indices` along an axis; repeated indices add."""

    def __init__(self, spec: Spec, axis: int, indices: Tensor, grad: Tensor) -> None:
        super().__init__(spec)
        self.axis, self.indices, self.grad = axis, indices, grad

    def add_to(self, ctx: Context, total: Tensor) -> None:
        out, indices, grad = (
            three_axes(ctx, t, self.axis) for t in (total, self.indices, self.grad)
        )
        ctx.launch("gather_grad", (out,), (indices, grad), ())


class TakeAlongAxis(Op):
    name = "take_along_axis"
    narrow = True

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def infer(self, x: Tensor, indices: Tensor) -> Spec:
        check_indices_fit(indices, x)
        axis = axis_of(self.axis, x.shape)
        try:
            shape = broadcast_shapes(resized(x.shape, axis, 1), indices.shape)
        except GraphError:
            raise GraphError(
                f"indices {indices.shape} and x {x.shape} do not broadcast outside axis {self.axis}"
            ) from None
        return Spec(shape, x.dtype)

    def forward(self, ctx: Context, x: Tensor, indices: Tensor) -> Tensor:
        shape, axis = ctx.spec.shape, axis_of(self.axis, x.shape)
        if x.dtype == BOOL:
            x = ctx.cast(x, INT64)
        x = x.broadcast(resized(shape, axis, x.shape[axis]))
        indices, out = indices.broadcast(shape), ctx.empty(shape, x.dtype)
        ctx.save(indices)
        ins = three_axes(ctx, indices, axis), three_axes(ctx, x, axis)
        ctx.launch("gather", (three_axes(ctx, out, axis),), ins, ())
        return ctx.cast(out, ctx.spec.dtype)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | SparseGradient | None]:
        (indices,), (shape, dtype) = ctx.saved, ctx.inputs[0]
        if not is_float(dtype):
            return (None,)
        axis = axis_of(self.axis, shape)
        spread = resized(grad.shape, axis, shape[axis])
        part = Scattered(
            Spec(spread, dtype if spread == shape else widened(dtype)), axis, indices, grad
        )
        return (part if spread == shape else unbroadcast(ctx, densify(ctx, [part]), shape),)

    def vjp(self, ctx: Context, grad: Operand, x: Operand, indices: Operand) -> tuple[Value]:
        axis = axis_of(self.axis, x.shape)
        spread = resized(grad.shape, axis, x.shape[axis])
        return (sum_to(apply(_ScatterAdd(spread, axis), grad, indices), spread, x.shape),)


class _ScatterAdd(Op):
    """Adds each element of x to zeros of a shape, at its index along an axis. It appears only
    inside gradient rules, so it has no `backward`."""

    name = "scatter_add"

    def __init__(self, shape: Shape, axis: int) -> None:
        self.shape, self.axis = shape, axis

    def infer(self, x: Tensor, indices: Tensor) -> Spec:
        return Spec(self.shape, x.dtype)

    def forward(self, ctx: Context, x: Tensor, indices: Tensor) -> Tensor:
        return densify(ctx, [Scattered(ctx.spec, self.axis, indices.broadcast(x.shape), x)])

    def vjp(self, ctx: Context, grad: Operand, x: Operand, indices: Operand) -> tuple[Value]:
        return (take_along_axis(grad, indices, self.axis),)


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 7, 5)), rng.integers(0, 7, (3, 9, 5)), 1)
    yield Sample(rng.normal(size=(5, 11)), rng.integers(-11, 11, (1, 3)))
    yield Sample(rng.normal(size=(4, 1)), rng.integers(0, 4, (6, 3)), axis=0)
    yield Sample(rng.normal(size=(3, 5)), np.zeros((3, 0), int))
    yield Sample(rng.integers(-(2**62), 2**62, (3, 5)), rng.integers(0, 5, (3, 2)))
    yield Sample(rng.random((3, 5)) < 0.5, rng.integers(0, 5, (3, 2)))


def _twin(torch: Any, x: Any, indices: Any, axis: int = -1) -> Any:
    return torch.take_along_dim(x, indices % x.shape[axis], axis)


@register(_samples, _twin, tolerance="accumulating")
def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Value:
    """As NumPy's: the other axes broadcast, and a negative index counts from the end."""
    return apply(TakeAlongAxis(axis), x, indices)
