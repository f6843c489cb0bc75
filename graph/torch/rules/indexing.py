"""Reading elements at indices."""

from __future__ import annotations

from typing import Any

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.dtypes import BOOL
from graph.torch.errors import Unsupported
from graph.torch.program import Var
from graph.torch.rules.views import axis_in, reshaped
from graph.torch.table import aten, rule


@rule(aten.index.Tensor, aten._unsafe_index)
def index_(x: Operand, indices: list[Operand | None]) -> Value:
    if any(it is not None and it.dtype == BOOL for it in indices):
        raise Unsupported("an index is a mask")
    return x[tuple(slice(None) if it is None else it for it in indices)]


@rule(aten.index_select.default)
def index_select(x: Operand, dim: int, index: Operand, result: Var) -> Value:
    taken = ops.take(reshaped(x, x.shape or (1,)), index, axis_in(dim, x.ndim))
    return reshaped(taken, result.shape)


@rule(aten.gather.default)
def gather(x: Operand, dim: int, index: Operand, result: Var) -> Value:
    axis, shape = axis_in(dim, x.ndim), index.shape or (1,)
    corner: list[Any] = [slice(None if at == axis else n) for at, n in enumerate(shape)]
    source = reshaped(x, x.shape or (1,))[(*corner,)]
    return reshaped(ops.take_along_axis(source, reshaped(index, shape), axis), result.shape)
