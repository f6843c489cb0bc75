"""Embeddings, and bags of them."""

from __future__ import annotations

from math import inf

import numpy as np

from graph import ops
from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.dtypes import INT64, is_float, widened
from graph.engines.tensor import Spec, Tensor
from graph.torch.errors import Refused, Unsupported
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.operands import as_parameter, cast, constant_of, known
from graph.torch.lower.table import rule

_SUM, _MEAN, _MAX = range(3)


class _DividedGradient(Composite):
    """Its first operand, whose gradient is divided by the second."""

    name = "scale_grad_by_freq"

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, x: Tensor, divisor: Tensor) -> Spec:
        return x.spec

    def define(self, ctx: Context, x: Operand, divisor: Operand) -> Value:
        return x

    def vjp(self, ctx: Context, grad: Operand, x: Operand, divisor: Operand) -> tuple[Value, None]:
        return grad / divisor, None


def _refuse_sparse(sparse: bool, lowering: Lowering) -> None:
    """`sparse` asks for something only where a gradient goes back to PyTorch's autograd."""
    if sparse and lowering.for_autograd and lowering.call.args["weight"].requires_grad:
        raise Refused(
            f"{lowering.call} has sparse=True, and the backend's gradients are dense: use "
            "compile_step, or make the embedding with sparse=False"
        )


def _counts(ids: Value, size: int) -> Value:
    """How often each number below `size` is among the ids, which have one axis."""
    return ops.scatter_add(ops.zeros(size, INT64), 0, ids, 1)


@rule(aten.embedding)
def embedding(
    table: Operand,
    indices: Operand,
    padding_idx: int,
    scale_grad_by_freq: bool,
    sparse: bool,
    lowering: Lowering,
) -> Value:
    _refuse_sparse(sparse, lowering)
    if not is_float(table.dtype):
        lowering.checks.add(known(indices >= 0), lambda: IndexError("index out of range in self"))
        return ops.take(table, indices, 0)
    padding = padding_idx if 0 <= padding_idx < table.shape[0] else None
    rows = ops.embedding(indices, as_parameter(table), padding)
    if not scale_grad_by_freq:
        return rows
    counts = ops.take(_counts(indices.reshape(indices.size), table.shape[0]), indices)
    return apply(_DividedGradient(), rows, counts[..., None])


def _norms(rows: Value, p: float) -> Value:
    if abs(p) == inf:
        return (ops.max if p > 0 else ops.min)(abs(rows), 1, keepdims=True)
    if p == 0:
        return (rows != 0).sum(1, keepdims=True)
    return (abs(rows) ** p).sum(1, keepdims=True) ** (1 / p)


@rule(aten.embedding_renorm)
def embedding_renorm(table: Operand, indices: Operand, max_norm: float, norm_type: float) -> Value:
    ids = indices.reshape(indices.size)
    rows = ops.take(table, ids, 0)
    norms = _norms(rows, norm_type).astype(table.dtype)
    rows = ops.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return ops.scatter(
        table, 0, ops.broadcast_to(ids[:, None], (indices.size, table.shape[1])), rows
    )


@rule(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    table: Operand,
    indices: Operand,
    offsets: Operand,
    mode: int,
    sparse: bool,
    per_sample_weights: Operand | None,
    include_last_offset: bool,
    scale_grad_by_freq: bool,
    result: Var,
    lowering: Lowering,
    padding_idx: int | None = None,
) -> list[Value | None]:
    """It gives only the first result. The op's others serve PyTorch's own backward."""
    _refuse_sparse(sparse, lowering)
    if scale_grad_by_freq or indices.ndim != 1:
        raise Unsupported("its rule takes indices with one axis, and no scale_grad_by_freq")
    if lowering.call.op.overloadpacket is not aten.embedding_bag and padding_idx == -1:
        padding_idx = None
    (count,), (bags, width) = indices.shape, result.shape
    rows = ops.embedding(indices, as_parameter(table), padding_idx)
    even = padding_idx is None and _are_even(offsets, count, bags) and mode != _MAX
    if per_sample_weights is not None or not even:  # or the lowering would widen the whole table
        rows = cast(rows, widened(table.dtype))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    if even:
        reduce = ops.sum if mode == _SUM else ops.mean
        return [reduce(rows.reshape(bags, count // bags, width), 1), None, None, None]
    ends = ops.concatenate([offsets, ops.full((1,), count, INT64)])
    lowering.checks.add(
        known((ends[:-1] <= ends[1:]) & (ends[:1] == 0)),
        lambda: RuntimeError(f"offsets must start at 0, never fall, and stay within {count}"),
    )
    # One more bag takes the rows that are in none: padding, and those after a last offset.
    bag = ops.cumsum(_counts(ops.clip(offsets[1:], 0, count), count + 1))[:count]
    if padding_idx is not None:
        bag = ops.where(indices == padding_idx % table.shape[0], bags, bag)
    if mode == _MAX:
        return [_bag_maxima(known(rows), bag, bags), None, None, None]
    each = ops.broadcast_to(bag[:, None], (count, width))
    sums = ops.scatter_add(ops.zeros((bags + 1, width), widened(table.dtype)), 0, each, rows)
    if mode == _MEAN:
        sums = sums / ops.maximum(_counts(bag, bags + 1), 1)[:, None]
    return [sums[:bags], None, None, None]


def _are_even(offsets: Operand, count: int, bags: int) -> bool:
    """Whether the bags are known to have one size, as they do for indices with two axes."""
    starts = constant_of(offsets)
    if starts is None or not (count and bags) or count % bags:
        return False
    return np.array_equal(starts.numpy(), np.arange(len(starts)) * (count // bags))


def _bag_maxima(rows: Operand, bag: Value, bags: int) -> Value:
    """The first of equal rows gets the gradient, and an empty bag gives 0."""
    count, width = rows.shape
    # Of equal indices `scatter` keeps the last, so the best row goes last.
    order = ops.flip(ops.argsort(rows, 0, descending=True), 0)
    best = ops.scatter(ops.full((bags + 1, width), count, INT64), 0, ops.take(bag, order), order)
    return ops.take_along_axis(ops.pad(rows, {0: (0, 1)}), best[:bags], 0)
