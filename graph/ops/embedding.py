"""Looking up the rows of a table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import ByDefinition, Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import Gradients, Op
from graph.core.registry import Sample, register
from graph.core.rows import RowGradients
from graph.core.value import Value
from graph.engines.dtypes import INT64
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_int
from graph.ops.common import as_rows, flattened
from graph.ops.gather import take_along_axis
from graph.ops.host_checks import CheckIndices
from graph.ops.selection import where
from graph.ops.view import stop_gradient

__all__ = ["embedding"]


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

    def implementation(self, ctx: Context) -> Op:
        return self if super().implementation(ctx) is self else _DefinedForward(self)

    def forward(self, ctx: Context, ids: Tensor, table: Tensor) -> Tensor:
        ids = flattened(ctx, ids)
        out = ctx.empty((ids.shape[0], table.shape[1]), table.dtype)
        ctx.launch("embedding", (out,), (ids, ctx.contiguous(table)), ())
        ctx.save(ids)
        return ctx.reshape(out, ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[None, RowGradients]:
        assert ctx.given is not None
        table, ids = Spec(*ctx.given[1]), flattened(ctx, ctx.saved[0])
        return None, RowGradients(table, ids, as_rows(ctx, grad), self._padding(table.shape))


class _DefinedForward(ByDefinition):
    """On an engine without the kernels, the gradient still says which rows were looked up."""

    def backward(self, ctx: Context, grad: Tensor) -> Gradients:
        return self.op.backward(ctx, grad)


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.integers(5, size=(3, 7)), rng.normal(size=(6, 11)))
    yield Sample(np.array(2), rng.normal(size=(3, 1)))
    yield Sample(np.zeros((0, 2), "int64"), rng.normal(size=(3, 5)))
    # No id names the padding row: its gradient is zero by rule, and would fail gradcheck.
    yield Sample(np.array([0, 3, 1, 3]), rng.normal(size=(4, 3)), padding_idx=-2)


def _twin(torch: Any, ids: Any, table: Any, padding_idx: int | None = None) -> Any:
    return torch.nn.functional.embedding(ids, table, padding_idx)


@register(_samples, _twin, tolerance="accumulating")
def embedding(ids: Any, table: Any, padding_idx: int | None = None) -> Value:
    """`table[ids]`. An id outside the table is an error, a negative one too. Row `padding_idx` is
    read like any other, but gets no gradient."""
    return apply(Embedding(padding_idx), ids, table)
