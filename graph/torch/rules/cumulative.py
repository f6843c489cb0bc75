"""Running sums, products and extremes along an axis."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.operands import cast, known
from graph.torch.lower.table import rule
from graph.torch.rules.ordering import picked
from graph.torch.rules.special import logaddexp
from graph.torch.rules.views import along, with_an_axis


def _running(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def run(x: Operand, dim: int, result: Var) -> Value:
        x = cast(x, result.dtype)
        return function(x, dim) if x.ndim else x

    return run


rule(aten.cumsum)(_running(ops.cumsum))
rule(aten.cumprod)(_running(ops.cumprod))


def _strides(n: int) -> Iterator[int]:
    """To join each element with the one 1, 2, 4... places before it makes a running total."""
    return (2**power for power in range(max(n - 1, 0).bit_length()))


@rule(aten.logcumsumexp)
def logcumsumexp(x: Operand, dim: int, result: Var) -> Value:
    y = with_an_axis(x)
    axis, total = dim % y.ndim, y
    for stride in _strides(y.shape[axis]):
        earlier, later = along(total, axis, slice(-stride)), along(total, axis, slice(stride, None))
        joined = logaddexp(earlier, later)
        total = known(ops.concatenate([along(total, axis, slice(stride)), joined], axis))
    return total.reshape(result.shape)


def _running_extreme(beats: Callable[[Value, Value], Value]) -> Callable[..., list[Value]]:
    """The last of equal values wins, and NaN beats every number."""

    def run(x: Operand, dim: int, result: Var) -> list[Value]:
        x = with_an_axis(x)
        axis, n = dim % x.ndim, x.shape[dim]
        best = ops.stop_gradient(x)
        at = ops.broadcast_to(np.arange(n).reshape(-1, *[1] * (x.ndim - axis - 1)), x.shape)
        for stride in _strides(n):
            before = np.maximum(np.arange(n) - stride, 0)
            earlier = ops.take(best, before, axis)
            stays = beats(best, earlier) | ops.isnan(best)
            best, at = (
                ops.where(stays, best, earlier),
                ops.where(stays, at, ops.take(at, before, axis)),
            )
        return picked(x, at, dim, result)

    return run


rule(aten.cummax)(_running_extreme(ops.greater_equal))
rule(aten.cummin)(_running_extreme(ops.less_equal))
