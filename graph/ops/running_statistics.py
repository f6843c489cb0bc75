"""The update of a batch norm's running statistics."""

from __future__ import annotations

from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.op import Op
from graph.engines.dtypes import widened
from graph.engines.program import Program, single
from graph.engines.tensor import Spec, Tensor


def _moving_average(dtype: np.dtype, old: float, new: float) -> Program:
    """running * old + statistic * new"""
    steps = ("multiply", (0, 2)), ("multiply", (1, 3)), ("add", (4, 5))
    return Program(dtype, 2, (old, new), steps, (6,))


def _cumulative_average(dtype: np.dtype, correction: float) -> Program:
    """running + (statistic * correction - running) / batches"""
    steps = ("multiply", (1, 3)), ("subtract", (4, 0)), ("divide", (5, 2)), ("add", (0, 6))
    return Program(dtype, 3, (correction,), steps, (7,))


class UpdateStatistics(Op):
    """Moves the running statistics towards the batch's and counts the batch, once, if the whole
    pass succeeds. With no momentum, every batch so far has the same weight."""

    name = "track_statistics"
    differentiable = False
    narrow = True  # it must update the running statistics themselves, and not widened copies

    def __init__(self, momentum: float | None, count: int) -> None:
        self.momentum = momentum
        self.corrections = 1, count / (count - 1)  # the running variance is unbiased

    def infer(self, mean: Tensor, *others: Tensor | None) -> Spec:
        return mean.spec

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        """The operands are the batch's mean and variance, the running ones, and the batch count."""
        stats, running, batches = operands[:2], operands[2:4], operands[4]
        if batches is not None:
            ctx.defer("map", (batches,), (batches,), (single("add", batches.dtype, (None, 1)),))
        for total, statistic, correction in zip(running, stats, self.corrections):
            ins, dtype = [total, statistic], widened(total.dtype)
            if self.momentum is None:
                ins, program = [*ins, batches], _cumulative_average(dtype, correction)
            else:
                program = _moving_average(dtype, 1 - self.momentum, self.momentum * correction)
            ctx.defer("map", (total,), tuple(ins), (program,))
        return stats[0]
