"""Views. A graph lays memory out as it likes, so a view and a copy of it have the same rule."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.operands import known
from graph.torch.lower.table import rule


def axis_in(dim: int, ndim: int) -> int:
    """An axis counted from the front. PyTorch lets a tensor with no axes have axis 0 or -1."""
    return dim % max(ndim, 1)


def with_an_axis(x: Operand) -> Operand:
    """An op along an axis takes a tensor that has none as one of shape (1,)."""
    return x if x.ndim else known(x.reshape(1))


def reshaped(x: Any, shape: Any) -> Value:
    return x if isinstance(x, Operand) and x.shape == tuple(shape) else ops.reshape(x, (*shape,))


def expanded(x: Any, shape: Any) -> Value:
    same = isinstance(x, Operand) and x.shape == tuple(shape)
    return x if same else ops.broadcast_to(x, (*shape,))


def along(x: Value, axis: int, index: Any) -> Value:
    return x[(*[slice(None)] * axis, index)]


def narrowed(x: Operand, axis: int, start: int, length: int) -> Value:
    return x if length == x.shape[axis] else along(x, axis, slice(start, start + length))


@rule(
    *(aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.view_as),
    *(aten.reshape, aten.reshape_as, aten._reshape_alias, aten._reshape_alias_copy),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.ravel, aten.alias, aten.alias_copy),
    *(aten.squeeze, aten.squeeze_copy, aten.unsqueeze, aten.unsqueeze_copy),
    *(prims.reshape, prims.view_of, prims.squeeze, prims.split_dim),
    *(prims.collapse, prims.collapse_view),
)
def reshape(
    x: Operand,
    result: Var,
    size: Any = None,
    shape: Any = None,
    other: Any = None,
    stride: Any = None,
    dim: Any = None,
    sizes: Any = None,
    start_dim: Any = None,
    end_dim: Any = None,
    dimensions: Any = None,
    outer_length: Any = None,
    start: Any = None,
    end: Any = None,
) -> Value:
    """Each of these ops has its own arguments for what the result's shape says."""
    return reshaped(x, result.shape)


@rule(aten.expand, aten.expand_copy, aten.expand_as, aten.broadcast_to)
def expand(
    x: Operand, result: Var, size: Any = None, other: Any = None, implicit: bool = False
) -> Value:
    return expanded(x, result.shape)


@rule(prims.broadcast_in_dim)
def broadcast_in_dim(x: Operand, shape: list[int], broadcast_dimensions: list[int]) -> Value:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return expanded(reshaped(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@rule(aten.permute, aten.permute_copy)
def permute(x: Operand, dims: list[int]) -> Value:
    order = [axis_in(dim, x.ndim) for dim in dims]
    return x if order == sorted(order) else ops.transpose(x, order)


@rule(prims.transpose)
def prims_transpose(x: Operand, permutation: list[int]) -> Value:
    return permute(x, permutation)


@rule(aten.transpose.int, aten.transpose_copy, aten.swapdims)
def transpose(x: Operand, dim0: int, dim1: int) -> Value:
    return x if axis_in(dim0, x.ndim) == axis_in(dim1, x.ndim) else ops.swapaxes(x, dim0, dim1)


@rule(aten.t, aten.t_copy, aten.numpy_T)
def reverse_axes(x: Operand) -> Value:
    return permute(x, [*reversed(range(x.ndim))])


@rule(aten.slice.Tensor, aten.slice_copy)
def slice_(x: Operand, dim: int, start: int | None, end: int | None, step: int) -> Value:
    axis = axis_in(dim, x.ndim)
    kept = range(x.shape[axis])[start:end:step]
    return x if len(kept) == x.shape[axis] else along(x, axis, slice(kept.start, kept.stop, step))


@rule(aten.narrow.default, aten.narrow_copy)
def narrow(x: Operand, dim: int, start: int, length: int) -> Value:
    axis = axis_in(dim, x.ndim)
    return narrowed(x, axis, start + x.shape[axis] * (start < 0), length)


@rule(aten.select.int, aten.select_copy)
def select(x: Operand, dim: int, index: int) -> Value:
    return along(x, axis_in(dim, x.ndim), index)


@rule(
    *(aten.split.Tensor, aten.split.sizes, aten.split_copy, aten.unsafe_split),
    *(aten.split_with_sizes, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes),
    *(aten.chunk, aten.unsafe_chunk),
)
def split(
    x: Operand,
    dim: int,
    results: list[Var],
    split_size: Any = None,
    split_sizes: Any = None,
    chunks: Any = None,
) -> list[Value]:
    axis = axis_in(dim, x.ndim)
    lengths = [it.shape[axis] for it in results]
    return [narrowed(x, axis, *span) for span in zip(accumulate(lengths, initial=0), lengths)]


@rule(aten.unbind.int, aten.unbind_copy)
def unbind(x: Operand, dim: int) -> list[Value]:
    return [select(x, dim, index) for index in range(x.shape[dim])]
