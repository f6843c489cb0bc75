"""Shape rules and launches that several families of ops share."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.leaves import as_value
from graph.core.value import Value
from graph.engines.dtypes import widened
from graph.engines.errors import GraphError
from graph.engines.modes import ReduceKind
from graph.engines.tensor import Shape, Tensor
from graph.ops.arguments import check_int

# The gradient of a vector this long, such as the bias of a vocabulary, adds its rows in order, as
# the weight's gradient does. Both can then be summed over one tile of rows after another.
_LONG_BIAS = 2048


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, n in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = n
            elif n not in (1, result[axis]):
                raise GraphError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def axis_of(axis: Any, shape: Shape) -> int:
    """An axis counted from the front."""
    if not -len(shape) <= check_int(axis, "an axis") < len(shape):
        raise GraphError(f"axis {axis} is out of range for shape {shape}")
    return int(axis) % len(shape)


def axes_of(axis: Any, shape: Shape) -> tuple[int, ...]:
    """NumPy's `axis` argument (None, one or several) as sorted axes counted from the front."""
    if axis is None:
        return tuple(range(len(shape)))
    axes = sorted(axis_of(one, shape) for one in (axis if isinstance(axis, Sequence) else (axis,)))
    if len(set(axes)) < len(axes):
        raise GraphError(f"axis {axis} names an axis twice")
    return tuple(axes)


def resized(shape: Shape, axis: int, n: int) -> Shape:
    """The shape with size `n` along an axis."""
    return (*shape[:axis], n, *shape[axis + 1 :])


def around(shape: Shape, start: int, stop: int) -> Shape:
    """(outer, n, inner), where the axes from `start` up to `stop` count as one of n slices."""
    return prod(shape[:start]), prod(shape[start:stop]), prod(shape[stop:])


def three_axes(ctx: Context, x: Tensor, axis: int) -> Tensor:
    """As (outer, axis, inner)."""
    return ctx.reshape(x, around(x.shape, axis, axis + 1))


def along_axis(name: str, x: Any, axis: int | None) -> tuple[Value, int]:
    """The operand and the axis of an op for which, as in NumPy, an axis of None flattens x."""
    x = as_value(x, name)
    return (x.reshape(-1), 0) if axis is None else (x, check_int(axis, f"{name}: axis"))


def flattened(ctx: Context, x: Tensor) -> Tensor:
    """Contiguous, with one axis."""
    return ctx.reshape(ctx.contiguous(x), (x.size,))


def as_rows(ctx: Context, x: Tensor) -> Tensor:
    """Contiguous, as (rows, last axis)."""
    return ctx.reshape(ctx.contiguous(x), (prod(x.shape[:-1]), x.shape[-1]))


@lru_cache(maxsize=1024)
def _reduction_layout(shape: Shape, axes: tuple[int, ...]) -> tuple[Shape, Shape]:
    """A permutation that brings the axes together, and then (outer, n, inner)."""
    first = axes[0] if axes else 0
    after = [axis for axis in range(first, len(shape)) if axis not in axes]
    sizes = prod(shape[:first]), prod(shape[a] for a in axes), prod(shape[a] for a in after)
    return (*range(first), *axes, *after), sizes


def reduce(
    ctx: Context,
    x: Tensor,
    axes: tuple[int, ...],
    shape: Shape,
    kind: int = ReduceKind.SUM,
    divisor: float = 1.0,
    dtype: np.dtype | None = None,
) -> Tensor:
    """Reduces floats or int64 over sorted axes. `shape` is what is left, with any axes of 1.
    The result has the dtype of x or, if that is narrow, may be given its compute `dtype`."""
    order, sizes = _reduction_layout(x.shape, axes)
    out = ctx.empty((sizes[0], sizes[2]), x.dtype if dtype is None else dtype)
    ctx.launch("reduce", (out,), (ctx.reshape(x.permute(order), sizes),), (kind, float(divisor)))
    return ctx.reshape(out, shape)


def _broadcast_axes(full: Shape, shape: Shape) -> tuple[int, ...]:
    """The axes of `full` along which an array of `shape` is repeated."""
    padded = (1,) * (len(full) - len(shape)) + shape
    return tuple([axis for axis, n in enumerate(padded) if n != full[axis]])


def unbroadcast(ctx: Context, grad: Tensor, shape: Shape) -> Tensor:
    """Sums a gradient back to the shape of an operand that was broadcast."""
    if grad.shape == shape:
        return grad
    if not (axes := _broadcast_axes(grad.shape, shape)):
        return ctx.reshape(grad, shape)
    if not (len(shape) == 1 and shape[0] >= _LONG_BIAS):
        return reduce(ctx, grad, axes, shape)
    rows, out = prod(grad.shape[:-1]), ctx.empty((1, *shape), grad.dtype)
    ones = ctx.full((), widened(grad.dtype), 1.0).broadcast((1, rows))
    ctx.launch("matmul", (out,), (ones, ctx.reshape(grad, (rows, *shape))), (None,))
    return ctx.reshape(out, shape)


def sum_to(grad: Value, full: Shape, shape: Shape) -> Value:
    """`unbroadcast` for a gradient rule, where `grad` is a value of shape `full`."""
    if full == shape:
        return grad
    axes = _broadcast_axes(full, shape)
    return (grad.sum(axes) if axes else grad).reshape(shape)
