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
from graph.engines.tensor import Spec, Tensor
from graph.ops.common import as_rows, flattened
from graph.ops.gather import CheckIndices, take_along_axis

__all__ = ["embedding"]


class RowGradients(SparseGradient):
    """Row `ids[i]` of a table has the gradient `rows[i]`; repeated ids add."""

    def __init__(self, spec: Spec, ids: Tensor, rows: Tensor) -> None:
        super().__init__(spec)
        self.ids, self.rows = ids, rows

    def add_to(self, ctx: Context, total: Tensor) -> None:
        ctx.launch("embedding_grad", (total,), (self.ids, self.rows), ())


class Embedding(Composite):
    name = "embedding"
    floats = (1,)
    kernels = ("embedding", "embedding_grad")

    def infer(self, ids: Tensor, table: Tensor) -> Spec:
        if ids.dtype != INT64:
            raise GraphError(f"ids come first, and must be integers, not {ids.dtype}")
        if table.ndim != 2:
            raise GraphError(f"the table must have shape (rows, width), not {table.shape}")
        return Spec((*ids.shape, table.shape[1]), table.dtype)

    def define(self, ctx: Context, ids: Operand, table: Operand) -> list[Value]:
        check = apply(CheckIndices("id", table.shape[0]), ids)
        rows = take_along_axis(table, ids.reshape(ids.size, 1), 0)
        return [rows.reshape((*ids.shape, table.shape[1])), check]

    def forward(self, ctx: Context, ids: Tensor, table: Tensor) -> Tensor:
        ids = flattened(ctx, ids)
        out = ctx.empty((ids.shape[0], table.shape[1]), table.dtype)
        ctx.launch("embedding", (out,), (ids, ctx.contiguous(table)), ())
        ctx.save(ids)
        return ctx.reshape(out, ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[None, SparseGradient]:
        return None, RowGradients(ctx.inputs[1], ctx.saved[0], as_rows(ctx, grad))


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.integers(5, size=(3, 7)), rng.normal(size=(6, 11)))
    yield Sample(np.array(2), rng.normal(size=(3, 1)))
    yield Sample(np.zeros((0, 2), "int64"), rng.normal(size=(3, 5)))


def _twin(torch: Any, ids: Any, table: Any) -> Any:
    return torch.nn.functional.embedding(ids, table)


@register(_samples, _twin, tolerance="accumulating")
def embedding(ids: Any, table: Any) -> Value:
    """`table[ids]`. An id outside the table is an error, a negative one too."""
    return apply(Embedding(), ids, table)
