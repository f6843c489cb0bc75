"""Losses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from graph import ops
from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.dtypes import is_float, widened
from graph.engines.tensor import Spec, Tensor
from graph.ops.common import broadcast_shapes
from graph.ops.cross_entropy import CrossEntropy, NllLoss
from graph.ops.elementwise_loss import reduced
from graph.torch.ir.schemas import aten
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.operands import known
from graph.torch.lower.table import rule
from graph.torch.rules.linear import require_floats
from graph.torch.trace.stand_ins import results_from, stand_in

_REDUCTIONS = ("none", "mean", "sum")  # ATen numbers them in this order


class _CrossEntropy(CrossEntropy):
    """Its loss is not rounded to bfloat16, since the call may be for float32 logits."""

    empty_mean_is_nan = True

    def stored_type(self, operands: Sequence[Any]) -> np.dtype:
        return widened(super().stored_type(operands))

    def infer(self, logits: Tensor, targets: Tensor, weight: Tensor | None) -> Spec:
        shape, dtype = super().infer(logits, targets, weight)
        return Spec(shape, widened(dtype))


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


def _with_wide_targets(op: Any, x: torch.Tensor, target: torch.Tensor, *args: Any) -> torch.Tensor:
    """PyTorch's kernel for rows takes targets of uint8, and its shape rule does not."""
    return op(x, target.long() if target.dtype == torch.uint8 and x.ndim <= 2 else target, *args)


for _op in (aten.cross_entropy_loss, aten.nll_loss, aten.nll_loss_nd):
    stand_in(_op.default)(partial(_with_wide_targets, _op.default))


def _paired(x: Operand, target: Operand) -> tuple[Value, Value]:
    """Our losses refuse to pair every row with every target, and PyTorch's do it."""
    require_floats(x)
    shape = broadcast_shapes(x.shape, target.shape)
    return x if shape in (x.shape, target.shape) else ops.broadcast_to(x, shape), target


@rule(aten.mse_loss)
def mse_loss(x: Operand, target: Operand, reduction: int) -> Value:
    return ops.mse_loss(*_paired(x, target), _REDUCTIONS[reduction])


@rule(aten.l1_loss)
def l1_loss(x: Operand, target: Operand, reduction: int) -> Value:
    return ops.l1_loss(*_paired(x, target), _REDUCTIONS[reduction])


@rule(aten.huber_loss)
def huber_loss(x: Operand, target: Operand, reduction: int, delta: float) -> Value:
    return ops.huber_loss(*_paired(x, target), _REDUCTIONS[reduction], delta)


@rule(aten.smooth_l1_loss)
def smooth_l1_loss(x: Operand, target: Operand, reduction: int, beta: float) -> Value:
    return ops.smooth_l1_loss(*_paired(x, target), _REDUCTIONS[reduction], beta)


@rule(aten.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    x: Operand, target: Operand, weight: Operand | None, pos_weight: Operand | None, reduction: int
) -> Value:
    return ops.binary_cross_entropy_with_logits(
        x, target, weight, _REDUCTIONS[reduction], pos_weight
    )


class _BinaryCrossEntropy(Composite):
    """PyTorch bounds the logarithms and the gradient, so both are finite at 0 and 1."""

    name = "binary_cross_entropy"
    floats = (0, 1)

    def infer(self, x: Tensor, target: Tensor) -> Spec:
        return x.spec

    def define(self, ctx: Context, x: Operand, target: Operand) -> Value:
        logs = ops.maximum(ops.log1p(-x), -100), ops.maximum(ops.log(x), -100)
        return (target - 1) * logs[0] - target * logs[1]

    def vjp(self, ctx: Context, grad: Operand, x: Operand, target: Operand) -> tuple[Value, Value]:
        dx = grad * (x - target) / ops.maximum((1 - x) * x, 1e-12)
        return dx, -grad * ops.log(x / (1 - x))


@rule(aten.binary_cross_entropy)
def binary_cross_entropy(
    x: Operand, target: Operand, weight: Operand | None, reduction: int, lowering: Lowering
) -> Value:
    for name, it in (("input", x), ("target", target)):
        error = partial(RuntimeError, f"all elements of {name} should be between 0 and 1")
        lowering.checks.add(known((it >= 0) & (it <= 1)), error)
    losses = apply(_BinaryCrossEntropy(), x, target.reshape(x.shape))
    losses = losses if weight is None else losses * weight
    return reduced(losses, _REDUCTIONS[reduction], _BinaryCrossEntropy.name)


@stand_in(aten.ctc_loss)
def _ctc_loss_shape(log_probs: torch.Tensor, *args: Any) -> torch.Tensor:
    """It runs in PyTorch, whose shape rule would read the lengths."""
    *_, reduction, _ = args
    shape = log_probs.shape[1:-1] if _REDUCTIONS[reduction] == "none" else ()
    return results_from(log_probs, shape)[0]


@stand_in(aten.multilabel_margin_loss)
def _multilabel_shape(x: torch.Tensor, target: torch.Tensor, reduction: int) -> torch.Tensor:
    """PyTorch's shape rule gives one row's loss an axis, and its kernel does not."""
    loss = aten.multilabel_margin_loss(x, target, reduction)
    return loss if x.ndim > 1 else loss.sum()
