"""Reading elements at indices, and finding indices."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.dtypes import is_float
from graph.engines.tensor import Shape
from graph.ops.common import broadcast_shapes
from graph.ops.view import BroadcastTo
from graph.torch.errors import Unsupported
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.operands import cast, constant_of, constant_operand, known
from graph.torch.lower.table import rule
from graph.torch.rules.views import axis_in, expanded, permute, reshaped, with_an_axis
from graph.torch.tensors.dtypes import MASKS


def require(lowering: Lowering, condition: Any, kind: type[Exception], fault: str) -> None:
    """The step raises eager's kind of error, with the user's line, unless all of it is true."""
    lowering.checks.add(known(condition), partial(kind, f"{lowering.call} {fault}"))


def check_index(
    lowering: Lowering, index: Operand, length: int, kind: type[Exception], wraps: bool = False
) -> None:
    """Our kernels count any negative index from the end. PyTorch does so only if its op `wraps`."""
    low, fixed = -length * wraps, constant_of(index)
    if not index.size or (fixed is not None and low <= fixed.min() and fixed.max() < length):
        return
    values = index.inputs[0] if isinstance(index.op, BroadcastTo) else index
    fault = f"has an index out of range: it must be at least {low} and below {length}"
    require(lowering, (values >= low) & (values < length), kind, fault)


def corner(x: Operand, shape: Shape) -> Operand:
    """The first elements along each axis."""
    return x if x.shape == shape else known(x[tuple(map(slice, shape))])


def masks_among(lowering: Lowering) -> list[bool]:
    """For each of the call's `indices`, whether it is a mask. As an operand, uint8 is int64."""
    given = lowering.call.args["indices"]
    return [it is not None and it.dtype in MASKS for it in given]


class Lookup(NamedTuple):
    """Tensors that index several axes, as one that indexes the middle of three."""

    order: list[int]
    """The permutation that brings the indexed axes together."""
    sizes: Shape
    """Of the permuted tensor, as (outer, indexed, inner)."""
    flat: Operand
    shape: Shape
    """Of the elements that it picks."""


def look_up(x: Operand, indices: list[Operand | None], lowering: Lowering) -> Lookup:
    """As in NumPy, the indices' axes replace neighbouring axes, and otherwise come first."""
    if any(masks_among(lowering)):
        raise Unsupported("it has a mask, and the number of elements that it picks is not known")
    given = {axis: it for axis, it in enumerate(indices) if it is not None}
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [axis for axis in range(x.ndim) if axis not in given]
    lengths = [x.shape[axis] for axis in given]
    before, after = ([x.shape[axis] for axis in it] for it in (others[:first], others[first:]))
    picks = broadcast_shapes(*[it.shape for it in given.values()])
    for it, length in zip(given.values(), lengths) if prod(picks) else ():
        check_index(lowering, it, length, IndexError, wraps=True)
    return Lookup(
        [*others[:first], *given, *others[first:]],
        (prod(before), prod(lengths), prod(after)),
        _flat_index([*given.values()], lengths),
        (*before, *picks, *after),
    )


def _flat_index(indices: list[Operand], lengths: list[int]) -> Operand:
    if len(indices) == 1:
        return indices[0]
    terms = []
    for at, (index, length) in enumerate(zip(indices, lengths)):
        stride = prod(lengths[at + 1 :])
        if (fixed := constant_of(index)) is None:
            terms.append(ops.where(index < 0, index + length, index) * stride)
        else:
            terms.append(constant_operand(fixed.long() % max(length, 1) * stride))
    return known(sum(terms[1:], terms[0]))


@rule(aten.index.Tensor, aten._unsafe_index)
def index_(x: Operand, indices: list[Operand | None], lowering: Lowering) -> Value:
    found = look_up(x, indices, lowering)
    table = reshaped(permute(x, found.order), found.sizes)
    return reshaped(ops.take(table, found.flat, 1), found.shape)


@rule(aten.index_select.default)
def index_select(x: Operand, dim: int, index: Operand, result: Var, lowering: Lowering) -> Value:
    x, axis = with_an_axis(x), axis_in(dim, x.ndim)
    check_index(lowering, index, x.shape[axis], RuntimeError if axis else IndexError)
    return reshaped(ops.take(x, index, axis), result.shape)


@rule(aten.take.default)
def take(x: Operand, index: Operand, lowering: Lowering) -> Value:
    check_index(lowering, index, x.size, IndexError, wraps=True)
    return ops.take(x, index)


@rule(aten.gather.default)
def gather(x: Operand, dim: int, index: Operand, result: Var, lowering: Lowering) -> Value:
    if not index.size:
        return reshaped(x.reshape(-1)[:0], result.shape)
    x, index, axis = with_an_axis(x), with_an_axis(index), axis_in(dim, x.ndim)
    check_index(lowering, index, x.shape[axis], RuntimeError)
    x = corner(x, (*index.shape[:axis], x.shape[axis], *index.shape[axis + 1 :]))
    return reshaped(known(ops.take_along_axis(x, index, axis)), result.shape)


@rule(aten.one_hot)
def one_hot(x: Operand, num_classes: int, result: Var, lowering: Lowering) -> Value:
    check_index(lowering, x, result.shape[-1], RuntimeError)
    return x[..., None] == ops.arange(result.shape[-1])


def bisect(table: Operand, keys: Operand, right: bool) -> Value:
    """For sorted rows (rows, n) and keys (rows, m), where each key belongs in its row."""
    length = table.shape[1]
    low, high = (expanded(cast(n, torch.int64), keys.shape) for n in (0, length))
    for _ in range(length.bit_length()):
        middle = ops.minimum((low + high) // 2, length - 1)
        found = ops.take_along_axis(table, middle)
        before = found > keys if right else found >= keys
        low, high = ops.where(before, low, middle + 1), ops.where(before, middle, high)
    return high


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar, scalars=("self",))
def searchsorted(
    table: Operand,
    self: Any,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Operand | None,
    result: Var,
    lowering: Lowering,
) -> Value:
    if sorter is not None:
        check_index(lowering, sorter, table.shape[-1], RuntimeError)
        table = known(ops.take_along_axis(table, sorter))
    rows = prod(table.shape[:-1])
    keys = cast(self, table.dtype if is_float(table.dtype) else known(self).dtype)
    keys = known(self) if isinstance(self, Operand) and self.ndim else keys
    table = known(reshaped(table, (rows, table.shape[-1])))
    keys = known(reshaped(keys, (rows, keys.size // max(rows, 1))))
    return reshaped(bisect(table, keys, right or side == "right"), result.shape)


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar, scalars=("self",))
def bucketize(
    x: Any, boundaries: Operand, out_int32: bool, right: bool, result: Var, lowering: Lowering
) -> Value:
    return searchsorted(boundaries, x, out_int32, right, None, None, result, lowering)


@rule(aten.repeat_interleave.Tensor)
def repeated_indices(repeats: Operand, output_size: int, lowering: Lowering) -> Value:
    fault = f"needs repeats that are not negative, and that add up to {output_size}"
    require(lowering, (repeats >= 0).all() & (repeats.sum() == output_size), RuntimeError, fault)
    return bisect(known(repeats.cumsum(0)[None]), known(ops.arange(output_size)[None]), True)[0]
