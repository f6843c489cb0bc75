"""Batch norm and instance norm, whose running statistics are operands and results."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from graph import ops
from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.leaves import apply, outputs_of
from graph.core.value import Value
from graph.engines.dtypes import widened
from graph.engines.tensor import Spec, Tensor
from graph.ops.batch_norm import BatchNorm
from graph.torch.errors import Unsupported
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.table import rule
from graph.torch.trace.interception import intercepts
from graph.torch.trace.recording import Recorder
from graph.torch.trace.stand_ins import hidden_writes

_RUNNING = ("running_mean", "running_var")


class _WithStatistics(BatchNorm):
    """It also gives the batch's mean and variance, which must be cut off from the gradient."""

    outputs = 3

    def infer(self, x: Tensor, *vectors: Tensor | None) -> list[Spec]:
        return [super().infer(x, *vectors), *[Spec(x.shape[1:2], widened(x.dtype))] * 2]

    def backward(self, ctx: Context, grad: Any) -> tuple[Tensor | None, ...]:
        return super().backward(ctx, grad[0])


@hidden_writes(aten.batch_norm, aten.native_batch_norm, aten._batch_norm_impl_index)
@hidden_writes(aten.instance_norm, aten.batch_norm_update_stats)
def _moved_statistics(args: dict[str, Any]) -> tuple[str, ...]:
    trains = args.get("training", args.get("use_input_stats", True))
    return tuple(name for name in _RUNNING if trains and args[name] is not None)


@rule(aten.batch_norm, aten.native_batch_norm, aten._batch_norm_impl_index, scalars=("momentum",))
@rule(
    aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional, scalars=("momentum",)
)
@rule(aten._batch_norm_with_update, aten._batch_norm_with_update_functional, scalars=("momentum",))
def batch_norm(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    momentum: Any,
    eps: float,
    results: list[Var],
    lowering: Lowering,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    training: bool = True,
) -> list[Value | None]:
    """Between the result and the next running statistics, some forms give what their backward
    needs. A program that reads that gets the decomposition."""
    running = [it for it in (running_mean, running_var) if it is not None]
    if len(running) == 1:
        raise Unsupported("its rule takes both running statistics, or neither")
    if training and running and x.size:
        op = _WithStatistics(True, None, eps, updatable=False)
        y, *batch = outputs_of(
            apply(op, x, None, None, weight, bias, None, optional=(1, 2, 3, 4, 5))
        )
        count = x.size // x.shape[1]
        corrections = 1, count / max(count - 1, 1)  # the running variance is unbiased
        moved: list[Any] = [
            old.astype(widened(old.dtype)) * (1 - momentum)
            + ops.stop_gradient(new) * (momentum * correction)
            for old, new, correction in zip(running, batch, corrections)
        ]
    else:
        used = (None, None) if training else (running_mean, running_var)
        y, moved = ops.batch_norm(x, *used, weight, bias, training, eps=eps), running
    call = lowering.call
    moved = moved if call.written or "functional" in call.op.name() else []
    return [y, *[None] * (len(results) - 1 - len(moved)), *moved]


@rule(aten._native_batch_norm_legit_no_training, aten._batch_norm_no_update)
def frozen_batch_norm(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand,
    running_var: Operand,
    momentum: float,
    eps: float,
    results: list[Var],
) -> list[Value | None]:
    y = ops.batch_norm(x, running_mean, running_var, weight, bias, False, eps=eps)
    return [y, *[None] * (len(results) - 1)]


@intercepts(_BatchNorm, "forward")
def _cumulative(recorder: Recorder, usual: Any, module: Any, input: torch.Tensor) -> torch.Tensor:
    """With `momentum=None`, PyTorch's module reads its count of batches as a Python float. This
    takes the same plain mean of all batches, and leaves the count in its tensor."""
    tracks = module.training and module.track_running_stats
    if module.momentum is not None or not tracks or module.num_batches_tracked is None:
        return usual(module, input)
    module._check_input_dim(input)
    running, affine = (module.running_mean, module.running_var), (module.weight, module.bias)
    mean, var = (it.clone() for it in running)
    y = torch.nn.functional.batch_norm(input, mean, var, *affine, True, 1.0, module.eps)
    count = module.num_batches_tracked.add_(1)
    for total, statistic in zip(running, (mean, var)):
        total.add_((statistic - total) / count)
    return y
