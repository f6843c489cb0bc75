"""Copies of a tensor, with elements assigned, added or reduced at indices or under a mask."""

from __future__ import annotations

from math import prod
from typing import Any

import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.dtypes import BOOL, is_float
from graph.engines.tensor import Shape
from graph.ops.scatter import Scatter
from graph.torch.errors import Unsupported
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.operands import cast, known
from graph.torch.lower.table import rule
from graph.torch.rules.builtins import overwrite
from graph.torch.rules.indexing import (
    check_index,
    corner,
    look_up,
    masks_among,
    require,
)
from graph.torch.rules.views import along, axis_in, expanded, permute, reshaped, with_an_axis


class _Assign(Scatter):
    """As in PyTorch, a value gets the gradient at its index even if a later one replaces it."""

    def _kept(self, picked: Value, indices: Operand, region: Shape) -> Value:
        return picked


def _scattered(x: Any, axis: int, index: Any, values: Any, accumulate: bool = False) -> Value:
    if accumulate:
        return ops.scatter_add(x, axis, index, values)
    return apply(_Assign(axis), x, index, values)


def _reduced(
    x: Operand, axis: int, index: Operand, values: Operand, reduce: str, include_self: bool = True
) -> Value:
    """`values` has the shape of `index`."""
    if reduce in ("amax", "max", "amin", "min"):
        return _extreme(x, axis, index, values, "max" in reduce, include_self)
    if reduce in ("prod", "multiply"):
        return _product(x, axis, index, values, include_self)
    start = x if include_self else _scattered(x, axis, index, cast(0, x.dtype))
    total = ops.scatter_add(start, axis, index, values)
    if reduce != "mean":
        return total
    counts = ops.scatter_add(ops.full(x.shape, int(include_self)), axis, index, 1)
    return total / ops.maximum(counts, 1) if is_float(x.dtype) else total // ops.maximum(counts, 1)


def _product(x: Operand, axis: int, index: Operand, values: Operand, include_self: bool) -> Value:
    """Sorted by index, the values form runs. A running product within each takes a logarithmic
    number of rounds, and then the last of equal indices wins."""
    order = ops.argsort(index, axis)
    at, products = (ops.take_along_axis(it, order, axis) for it in (index, values))
    one = cast(1, x.dtype)
    for gap in [2**n for n in range(max(index.shape[axis] - 1, 0).bit_length())]:
        earlier, later = slice(-gap), slice(gap, None)
        same = along(at, axis, earlier) == along(at, axis, later)
        factors = ops.where(same, along(products, axis, earlier), one)
        products = products * ops.pad(factors, {axis: (gap, 0)}, constant_values=1)
    if include_self:
        return x * ops.scatter(expanded(one, x.shape), axis, at, products)
    return ops.scatter(x, axis, at, products)


def _extreme(
    x: Operand, axis: int, index: Operand, values: Operand, largest: bool, include_self: bool
) -> Value:
    """The last of equal indices wins, so the values go in sorted, with NaN at the end."""
    keys = values if largest else -values if is_float(x.dtype) else -1 - values
    order = ops.argsort(keys, axis)
    at, ordered = (ops.take_along_axis(it, order, axis) for it in (index, values))
    found = _scattered(x, axis, at, ordered)
    found = (ops.maximum if largest else ops.minimum)(x, found) if include_self else found
    best = known(ops.stop_gradient(found))
    if not is_float(x.dtype):
        return best
    # Ties share the gradient. PyTorch counts x among them even where it is not included.
    region = corner(best, (*index.shape[:axis], x.shape[axis], *index.shape[axis + 1 :]))
    stays, wins = x == best, values == ops.take_along_axis(region, index, axis)
    ties = ops.scatter_add(stays.astype(x.dtype), axis, index, wins)
    kept, chosen = known(ops.where(stays, x, 0)), known(ops.where(wins, values, 0))
    return overwrite(known(_reduced(kept, axis, index, chosen, "sum", include_self) / ties), best)


def _with_nothing_from(x: Operand, source: Operand) -> Value:
    """`x`, by a way that gives `source` a gradient of zeros, as PyTorch does, and not None."""
    return ops.concatenate([x.reshape(x.size), source.reshape(source.size)[:0]]).reshape(x.shape)


@rule(aten.scatter, aten.scatter_reduce, scalars=("value",))
def scatter(
    x: Operand,
    dim: int,
    index: Operand,
    result: Var,
    lowering: Lowering,
    src: Operand | None = None,
    value: Any = None,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if not index.size:
        return x if src is None else _with_nothing_from(x, src)
    x, index, axis = with_an_axis(x), with_an_axis(index), axis_in(dim, x.ndim)
    check_index(lowering, index, x.shape[axis], RuntimeError)
    if src is None:
        values = known(expanded(cast(value, result.dtype), index.shape))
    else:
        values = corner(with_an_axis(src), index.shape)
    if reduce is None:
        return reshaped(known(_scattered(x, axis, index, values)), result.shape)
    return reshaped(known(_reduced(x, axis, index, values, reduce, include_self)), result.shape)


@rule(aten.scatter_add)
def scatter_add(
    x: Operand, dim: int, index: Operand, src: Operand, result: Var, lowering: Lowering
) -> Value:
    return scatter(x, dim, index, result, lowering, src, reduce="sum")


def _by_slices(x: Operand, dim: int, index: Operand) -> tuple[Operand, Operand]:
    """`x` as (outer, n, inner), and an index of slices as one for each of their elements."""
    shape, axis = x.shape or (1,), axis_in(dim, x.ndim)
    outer, inner = prod(shape[:axis]), prod(shape[axis + 1 :])
    spread = expanded(index.reshape(index.size, 1), (outer, index.size, inner))
    return known(reshaped(x, (outer, shape[axis], inner))), known(spread)


@rule(aten.index_copy)
def index_copy(x: Operand, dim: int, index: Operand, source: Operand, lowering: Lowering) -> Value:
    table, at = _by_slices(x, dim, index)
    check_index(lowering, index, table.shape[1], IndexError)
    return reshaped(_scattered(table, 1, at, reshaped(source, at.shape)), x.shape)


@rule(aten.index_fill, scalars=("value",))
def index_fill(x: Operand, dim: int, index: Operand, value: Any, lowering: Lowering) -> Value:
    """Through a mask, since a slice that is named twice gives `value` its gradient once."""
    table, _ = _by_slices(x, dim, index)
    check_index(lowering, index, table.shape[1], IndexError, wraps=True)
    mask = ops.scatter(ops.zeros(table.shape[1], BOOL), 0, index.reshape(index.size), True)
    return reshaped(ops.where(mask[:, None], cast(value, x.dtype), table), x.shape)


@rule(aten.index_add, aten.index_reduce, scalars=("alpha",))
def index_reduce(
    x: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    lowering: Lowering,
    reduce: str = "sum",
    include_self: bool = True,
    alpha: Any = 1,
) -> Value:
    table, at = _by_slices(x, dim, index)
    check_index(lowering, index, table.shape[1], IndexError)
    values = reshaped(source, at.shape)
    if isinstance(alpha, Operand) or alpha != 1:
        values = values * cast(alpha, x.dtype)
    return reshaped(_reduced(table, 1, at, known(values), reduce, include_self), x.shape)


@rule(aten.put)
def put(x: Operand, index: Operand, source: Operand, accumulate: bool, lowering: Lowering) -> Value:
    check_index(lowering, index, x.size, IndexError, wraps=True)
    flat, at, values = (it.reshape(it.size) for it in (x, index, source))
    return reshaped(_scattered(flat, 0, at, values, accumulate), x.shape)


@rule(aten.index_put, aten._unsafe_index_put, aten._index_put_impl)
def index_put(
    x: Operand,
    indices: list[Operand | None],
    values: Operand,
    accumulate: bool,
    lowering: Lowering,
    unsafe: bool = False,
) -> Value:
    given = [(axis, it) for axis, it in enumerate(indices) if it is not None]
    values = cast(values, x.dtype)
    if len(given) == 1 and any(masks_among(lowering)):
        return _put_under_mask(x, *given[0], values, accumulate, lowering)
    found = look_up(x, indices, lowering)
    permuted, (outer, _, inner) = known(permute(x, found.order)), found.sizes
    picks = outer, found.flat.size, inner
    at = expanded(found.flat.reshape(picks[1], 1), picks)
    spread = reshaped(expanded(_with_rank(values, len(found.shape)), found.shape), picks)
    written = _scattered(reshaped(permuted, found.sizes), 1, at, spread, accumulate)
    back = sorted(range(x.ndim), key=found.order.__getitem__)
    return permute(known(reshaped(written, permuted.shape)), back)


def _with_rank(x: Operand, rank: int) -> Operand:
    """With axes of size 1 added or dropped at the front."""
    shape = (1,) * rank + x.shape
    return known(reshaped(x, shape[len(shape) - rank :]))


def _put_under_mask(
    x: Operand, axis: int, mask: Operand, values: Operand, accumulate: bool, lowering: Lowering
) -> Value:
    """The mask covers neighbouring axes from `axis`, and `values` has one axis in their place."""
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    if mask.shape != x.shape[axis : axis + mask.ndim]:
        raise Unsupported(f"a mask of shape {mask.shape} does not fit the shape {x.shape}")
    flat, mask = reshaped(x, (*before, mask.size, *after)), cast(mask.reshape(mask.size), BOOL)
    values = _with_rank(values, axis + 1 + len(after))
    if (count := values.shape[axis]) != 1:
        fault = f"has {count} values for a mask with another number of true elements"
        require(lowering, mask.sum() == count, RuntimeError, fault)
        if not count:
            return x
        values = known(ops.take(values, _true_before(mask), axis))
    chosen = mask.reshape(mask.size, *[1] * len(after))
    return reshaped(ops.where(chosen, flat + values if accumulate else values, flat), x.shape)


def _true_before(mask: Operand) -> Value:
    """For each true element of a mask with one axis, how many come before it."""
    return ops.maximum(cast(mask, torch.int64).cumsum(0) - 1, 0)


@rule(aten.masked_scatter)
def masked_scatter(
    x: Operand, mask: Operand, source: Operand, result: Var, lowering: Lowering
) -> Value:
    flat = known(reshaped(expanded(mask, result.shape), (result.size,)))
    fault = f"has a mask with more true elements than the {source.size} of its source"
    require(lowering, flat.sum() <= source.size, RuntimeError, fault)
    if not source.size:
        return _with_nothing_from(known(expanded(x, result.shape)), source)
    return ops.where(mask, reshaped(ops.take(source, _true_before(flat)), result.shape), x)
