"""Running sums, products and extremes along an axis."""

from __future__ import annotations

from collections.abc import Callable

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.operands import cast
from graph.torch.program import Var
from graph.torch.table import aten, rule


def _running(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def run(x: Operand, dim: int, result: Var) -> Value:
        x = cast(x, result.dtype)
        return function(x, dim) if x.ndim else x

    return run


rule(aten.cumsum)(_running(ops.cumsum))
rule(aten.cumprod)(_running(ops.cumprod))
