"""The losses that add up a term for each row, written so that the rows can run in tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from graph.engines.dtypes import FLOAT64, INT64
from graph.engines.launch import Launch
from graph.engines.modes import CumulateKind, LossReduction, ReduceKind
from graph.engines.program import single
from graph.engines.tensor import Shape, Tensor

Empty = Callable[[Shape, np.dtype, str], Tensor]


def _cross_entropy(it: Launch, empty: Empty) -> list[Launch]:
    """A cross-entropy as one with no reduction, between launches that count the targets and add up
    the rows' losses as its kernel does. Its gradient then need not wait for the last row."""
    (loss, stats, count), targets, (ignored, reduction) = it.outs, it.ins[1], it.params
    rows, label, code = targets.size, loss.buffer.label, []

    def launch(kernel: str, out: Tensor, ins: tuple[Any, ...], *params: Any) -> Tensor:
        code.append(replace(it, kernel=kernel, outs=(out,), ins=ins, params=params))
        return out

    def mapped(formula: str | None, dtype: np.dtype, *operands: Any) -> Tensor:
        ins = tuple([t for t in operands if isinstance(t, Tensor)])
        numbers = tuple([None if isinstance(t, Tensor) else t for t in operands])
        out = empty(ins[0].shape, dtype, label)
        return launch("map", out, ins, single(formula, dtype, numbers))

    kept = mapped("not_equal", INT64, targets, ignored).view((1, rows, 1))
    launch("reduce", count.broadcast((1, 1)), (kept,), ReduceKind.SUM, 1.0)
    losses = loss if reduction == LossReduction.NONE else empty((rows,), stats.dtype, label)
    # Each piece counts its own targets too, at its first row, where nothing reads that.
    outs = losses, stats, empty((rows,), INT64, label)
    code.append(replace(it, outs=outs, params=(ignored, LossReduction.NONE)))
    if reduction == LossReduction.NONE:
        return code
    terms = mapped("add", FLOAT64, losses.view((1, rows, 1)), 0.0)  # the sum starts from +0
    sums = launch("cumulate", empty(*terms.spec, label), (terms, None), CumulateKind.SUM, False)
    total = sums.narrow(1, rows - 1, 1).view(())
    if reduction == LossReduction.MEAN:
        total = mapped("divide", FLOAT64, total, mapped("maximum", FLOAT64, count, 1.0))
    launch("map", loss, (mapped(None, stats.dtype, total),), single(None, stats.dtype, (None,)))
    return code


ROW_LOSSES = {"cross_entropy": _cross_entropy}
"""By kernel, what turns a launch into ones with the same bits, of which none both reads the logits
and sums over rows. The logits are the first input."""
