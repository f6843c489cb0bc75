"""The gradient of a table that only `embedding` reads, which is zero in all but a few rows.

SparseAdam must tell a row that was not looked up from one whose gradient is zero. So the first is
-0.0 for its parameters, and the second, being a sum from +0, never is. Adding -0.0 changes no bit,
and so the mark passes through every sum over calls and ranks, and into a file.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from graph.core.context import Context
from graph.core.gradients import GradientSums, SparseGradient, densify
from graph.core.parameter import Parameter
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor


class RowGradients(SparseGradient):
    """Row `ids[i]` of a table has the gradient `rows[i]`; repeated ids add. Row `padding` has
    none."""

    def __init__(self, spec: Spec, ids: Tensor, rows: Tensor, padding: int | None) -> None:
        super().__init__(spec)
        self.ids, self.rows, self.padding = ids, rows, padding

    def add_to(self, ctx: Context, total: Tensor) -> None:
        # Putting one row back as it was costs less than a masked copy of all the gradients.
        row = None if self.padding is None else total.narrow(0, self.padding, 1)
        before = row and ctx.copy(ctx.empty(*row.spec), row)
        if ctx.engine.supports("embedding_grad", total.dtype):
            ctx.launch("embedding_grad", (total,), (self.ids, self.rows), ())
        else:
            ins = for_each_column(self.ids, total), as_one_table(self.rows)
            ctx.launch("gather_grad", (as_one_table(total),), ins, ())
        if row and before:
            ctx.copy(row, before)


Coalesce = Callable[[Context, list[RowGradients], Parameter], Tensor | None]
"""Gives a table's gradient in a form that is smaller than the table, or else None."""


def as_one_table(t: Tensor) -> Tensor:
    """(rows, width) as (1, rows, width), for `gather` and `scatter`."""
    return t.broadcast((1, *t.shape))


def for_each_column(ids: Tensor, table: Tensor) -> Tensor:
    """The indices with which those kernels move whole rows."""
    return ids.broadcast((1, table.shape[1], ids.size)).swapped()


def leaf_gradient(
    ctx: Context, sums: GradientSums, slot: int, p: Parameter | None, coalesce: Coalesce | None
) -> Tensor | None:
    """Takes the contiguous gradient of an input, or of the parameter `p`."""
    if p is not None and (parts := sums.only_parts(slot, RowGradients)):
        return (coalesce and coalesce(ctx, parts, p)) or sum_rows(ctx, parts, p)
    grad = sums.take(ctx, slot)
    if p is not None and p.marks_rows and grad is not None:
        # It is a call, since a forward that no backward follows is recorded with one all the same.
        ctx.engine.call(partial(_refuse_dense, p), (), list, "")
    return grad and ctx.contiguous(grad)


def _refuse_dense(p: Parameter, _: Any) -> NoReturn:
    raise GraphError(
        f"SparseAdam moves only the rows that were looked up, but {p.name!r} has a dense gradient: "
        "it is used otherwise than as the table of an embedding, or inside a scan or ops.grad. "
        "Give it to another optimizer, such as Adam"
    )


def sum_rows(ctx: Context, parts: list[RowGradients], p: Parameter) -> Tensor:
    for part in parts if p.marks_rows else ():  # adding +0 leaves no term that is -0.0
        part.rows = ctx.map("add", ctx.empty(*part.rows.spec), part.rows, 0.0)
    return densify(ctx, parts, zero=p.no_gradient)
