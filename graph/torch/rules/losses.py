"""Losses."""

from __future__ import annotations

from graph import ops
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.dtypes import is_float
from graph.ops.common import broadcast_shapes
from graph.ops.cross_entropy import CrossEntropy, NllLoss
from graph.torch.table import aten, rule

_REDUCTIONS = ("none", "mean", "sum")  # ATen numbers them in this order


class _CrossEntropy(CrossEntropy):
    empty_mean_is_nan = True


class _NllLoss(NllLoss):
    empty_mean_is_nan = True


def _classes_last(x: Operand) -> Value:
    return x if x.ndim <= 2 else ops.transpose(x, (0, *range(2, x.ndim), 1))


def _targets(x: Operand, target: Operand) -> Value:
    if is_float(target.dtype):
        return _classes_last(target)
    return target.reshape(()) if x.ndim == 1 else target


@rule(aten.cross_entropy_loss)
def cross_entropy(
    x: Operand,
    target: Operand,
    weight: Operand | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
) -> Value:
    op = _CrossEntropy("cross_entropy", ignore_index, _REDUCTIONS[reduction], label_smoothing)
    return apply(op, _classes_last(x), _targets(x, target), weight, optional=(2,))


@rule(aten.nll_loss, aten.nll_loss_nd, aten.nll_loss2d)
def nll_loss(
    x: Operand, target: Operand, weight: Operand | None, reduction: int, ignore_index: int
) -> Value:
    op = _NllLoss("nll_loss", ignore_index, _REDUCTIONS[reduction])
    return apply(op, _classes_last(x), _targets(x, target), weight, optional=(2,))


def _paired(x: Operand, target: Operand) -> tuple[Value, Value]:
    """Our losses refuse to pair every row with every target, and PyTorch's do it."""
    shape = broadcast_shapes(x.shape, target.shape)
    return x if shape in (x.shape, target.shape) else ops.broadcast_to(x, shape), target


@rule(aten.mse_loss)
def mse_loss(x: Operand, target: Operand, reduction: int) -> Value:
    return ops.mse_loss(*_paired(x, target), _REDUCTIONS[reduction])
