"""Looking up the rows of a table."""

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
from graph.engines.dtypes import INT64
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_int
from graph.ops.common import as_rows, flattened
from graph.ops.gather import CheckIndices, take_along_axis
from graph.ops.selection import where
from graph.ops.view import stop_gradient

__all__ = ["embedding"]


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
        ctx.launch("embedding_grad", (total,), (self.ids, self.rows), ())
        if row and before:
            ctx.copy(row, before)


class Embedding(Composite):
    name = "embedding"
    floats, narrow = (1,), True
    kernels = ("embedding", "embedding_grad")

    def __init__(self, padding_idx: int | None) -> None:
        self.padding_idx = (
            None if padding_idx is None else check_int(padding_idx, "embedding: padding_idx")
        )

    def _padding(self, table: Shape) -> int | None:
        """The padding row, counted from the front."""
        return None if self.padding_idx is None else self.padding_idx % table[0]

    def infer(self, ids: Tensor, table: Tensor) -> Spec:
        if ids.dtype != INT64:
            raise GraphError(f"ids come first, and must be integers, not {ids.dtype}")
        if table.ndim != 2:
            raise GraphError(f"the table must have shape (rows, width), not {table.shape}")
        if (
            self.padding_idx is not None
            and not -table.shape[0] <= self.padding_idx < table.shape[0]
        ):
            raise GraphError(
                f"padding_idx {self.padding_idx} is out of range for a table of shape {table.shape}"
            )
        return Spec((*ids.shape, table.shape[1]), table.dtype)

    def define(self, ctx: Context, ids: Operand, table: Operand) -> list[Value]:
        check = apply(CheckIndices("id", table.shape[0]), ids)
        column = ids.reshape(ids.size, 1)
        rows = take_along_axis(table, column, 0)
        if (padding := self._padding(table.shape)) is not None:
            rows = where(column == padding, stop_gradient(rows), rows)
        return [rows.reshape((*ids.shape, table.shape[1])), check]

    def forward(self, ctx: Context, ids: Tensor, table: Tensor) -> Tensor:
        ids = flattened(ctx, ids)
        out = ctx.empty((ids.shape[0], table.shape[1]), table.dtype)
        ctx.launch("embedding", (out,), (ids, ctx.contiguous(table)), ())
        ctx.save(ids)
        return ctx.reshape(out, ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[None, SparseGradient]:
        table, rows = ctx.inputs[1], as_rows(ctx, grad)
        return None, RowGradients(table, ctx.saved[0], rows, self._padding(table.shape))


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.integers(5, size=(3, 7)), rng.normal(size=(6, 11)))
    yield Sample(np.array(2), rng.normal(size=(3, 1)))
    yield Sample(np.zeros((0, 2), "int64"), rng.normal(size=(3, 5)))
    # No id names the padding row, or finite differences would find the gradient that it is denied.
    yield Sample(np.array([0, 3, 1, 3]), rng.normal(size=(4, 3)), padding_idx=-2)


def _twin(torch: Any, ids: Any, table: Any, padding_idx: int | None = None) -> Any:
    return torch.nn.functional.embedding(ids, table, padding_idx)


@register(_samples, _twin, tolerance="accumulating")
def embedding(ids: Any, table: Any, padding_idx: int | None = None) -> Value:
    """`table[ids]`. An id outside the table is an error, a negative one too. Row `padding_idx` is
    read like any other, but gets no gradient."""
    return apply(Embedding(padding_idx), ids, table)
