"""The log-probability that rows of logits give to chosen classes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import INT64
from graph.engines.errors import GraphError
from graph.engines.modes import LossReduction
from graph.engines.tensor import Spec, Tensor
from graph.ops.arguments import check_int
from graph.ops.common import as_rows, flattened
from graph.ops.gather import CheckIndices, take_along_axis
from graph.ops.selection import maximum, where
from graph.ops.softmax import log_softmax

__all__ = ["cross_entropy", "selected_log_prob"]

REDUCTIONS = ("none", "sum", "mean")
_LOWEST = -(2**63)


class CrossEntropy(Composite):
    name = "cross_entropy"
    floats = (0,)
    kernels = ("cross_entropy", "cross_entropy_grad")

    def __init__(self, ignore_index: int | None, reduction: str) -> None:
        if not isinstance(reduction, str) or reduction not in REDUCTIONS:
            raise GraphError(f"{self.name}: reduction is one of {REDUCTIONS}, not {reduction!r}")
        what = f"{self.name}: ignore_index"
        ignored = _LOWEST if ignore_index is None else check_int(ignore_index, what)
        if not _LOWEST <= ignored < -_LOWEST:
            raise GraphError(f"{what} {ignored} does not fit int64")
        self.params = ignored, LossReduction[reduction.upper()]
        self.ignored, self.reduction, self.reduces = ignored, reduction, reduction != "none"

    def infer(self, logits: Tensor, targets: Tensor) -> Spec:
        if targets.dtype != INT64:
            raise GraphError(f"targets are class numbers, so integers, not {targets.dtype}")
        if not logits.shape:
            raise GraphError("the classes are the last axis of the logits, which have shape ()")
        if targets.shape != logits.shape[:-1]:
            raise GraphError(
                f"logits of shape {logits.shape}, with the classes last, need targets of shape "
                f"{logits.shape[:-1]}, not {targets.shape}"
            )
        return Spec(() if self.reduces else targets.shape, logits.dtype)

    def define(self, ctx: Context, logits: Operand, targets: Operand) -> list[Value]:
        classes = logits.shape[-1]
        check = apply(CheckIndices("target", classes, self.ignored), targets)
        kept = targets != self.ignored
        # An ignored row may hold NaN, which must reach neither the loss nor the gradient.
        log_probs = log_softmax(where(kept[..., None], logits, 0))
        if classes:
            log_probs = take_along_axis(log_probs, where(kept, targets, 0)[..., None])
        losses = where(kept, -log_probs.sum(-1), 0)
        if self.reduction == "mean":
            return [losses.sum() / maximum(kept.sum(), 1), check]
        return [losses.sum() if self.reduces else losses, check]

    def forward(self, ctx: Context, logits: Tensor, targets: Tensor) -> Tensor:
        logits, targets = as_rows(ctx, logits), flattened(ctx, targets)
        loss = ctx.empty(() if self.reduces else targets.shape, logits.dtype)
        stats, count = ctx.empty((logits.shape[0], 2), logits.dtype), ctx.empty((), INT64)
        ctx.launch("cross_entropy", (loss, stats, count), (logits, targets), self.params)
        ctx.save(logits, targets, stats, count)
        return ctx.reshape(loss, ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        saved = ctx.saved
        grad = grad if self.reduces else flattened(ctx, grad)
        dlogits = ctx.empty(saved[0].shape, grad.dtype)
        ctx.launch("cross_entropy_grad", (dlogits,), (*saved, grad), self.params)
        return ctx.reshape(dlogits, ctx.inputs[0].shape), None


class SelectedLogProb(CrossEntropy):
    name = "selected_log_prob"

    def define(self, ctx: Context, logits: Operand, targets: Operand) -> list[Value]:
        losses, check = super().define(ctx, logits, targets)
        return [-losses, check]

    def forward(self, ctx: Context, logits: Tensor, targets: Tensor) -> Tensor:
        loss = super().forward(ctx, logits, targets)
        return ctx.map("negative", loss, loss)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return super().backward(ctx, ctx.map("negative", ctx.output(), grad))


def _selected_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(3 * rng.normal(size=(2, 3, 19)), rng.integers(19, size=(2, 3)))
    yield Sample(rng.normal(size=5), np.array(3))
    yield Sample(rng.normal(size=(4, 3)), np.array([2, -100, 0, 2]), ignore_index=-100)


def _loss_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _selected_samples(rng)
    for reduction in ("none", "sum"):
        targets = np.array([[0, 1, 9], [1, 4, 4]])
        yield Sample(rng.normal(size=(2, 3, 10)), targets, ignore_index=1, reduction=reduction)
        yield Sample(rng.normal(size=(0, 3)), np.zeros(0, "int64"), reduction=reduction)


def _loss_twin(torch: Any, logits: Any, targets: Any, **options: Any) -> Any:
    rows = logits.reshape(-1, logits.shape[-1])
    loss = torch.nn.functional.cross_entropy(rows, targets.flatten(), **options)
    return loss.reshape(targets.shape) if loss.ndim else loss


@register(
    _loss_samples,
    _loss_twin,
    tolerance="accumulating",
    differs="The classes are the last axis. A mean with every target ignored is 0 and not NaN.",
)
def cross_entropy(
    logits: Any, targets: Any, ignore_index: int | None = -100, reduction: str = "mean"
) -> Value:
    """-log_softmax(logits)[target] over the last axis. A row whose target is `ignore_index` has no
    loss and no gradient, and does not count in the mean."""
    return apply(CrossEntropy(ignore_index, reduction), logits, targets)


def _selected_twin(torch: Any, logits: Any, ids: Any, **options: Any) -> Any:
    return -_loss_twin(torch, logits, ids, reduction="none", **options)


def _selected_and_empty(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _selected_samples(rng)
    yield Sample(rng.normal(size=(0, 3)), np.zeros(0, "int64"))


@register(_selected_and_empty, _selected_twin, tolerance="accumulating")
def selected_log_prob(logits: Any, ids: Any, ignore_index: int | None = None) -> Value:
    """log_softmax(logits)[id] over the last axis, without the whole log_softmax in memory. It has
    the same bits as minus the unreduced `cross_entropy`."""
    return apply(SelectedLogProb(ignore_index, "none"), logits, ids)
