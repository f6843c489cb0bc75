"""The log-probability that rows of logits give to chosen classes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import nan
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.leaves import apply
from graph.core.op import Gradients
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64, widened
from graph.engines.modes import LossReduction
from graph.engines.tensor import Tensor
from graph.ops.common import as_rows, flattened
from graph.ops.weighted_cross_entropy import WeightedCrossEntropy

__all__ = ["cross_entropy", "nll_loss", "selected_log_prob"]


class CrossEntropy(WeightedCrossEntropy):
    """The plain case, in one fused kernel for each pass. It leaves the others to its base class."""

    kernels = ("cross_entropy", "cross_entropy_grad")
    narrow = True

    @property
    def params(self) -> tuple[int, int]:
        return self.ignored, LossReduction[self.reduction.upper()]

    def _is_plain(self, operands: Sequence[Any]) -> bool:
        _, targets, weight = operands
        return getattr(targets, "dtype", BOOL) == INT64 and weight is None and not self.smoothing

    def takes_narrow(self, ctx: Context, operands: Sequence[Any]) -> bool:
        return self._is_plain(operands) and super().takes_narrow(ctx, operands)

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        if not self._is_plain(ctx.inputs):
            return super().forward(ctx, *operands)
        logits, targets = as_rows(ctx, operands[0]), flattened(ctx, operands[1])
        loss = ctx.empty(() if self.reduces else targets.shape, ctx.spec.dtype)
        stats, count = ctx.empty((logits.shape[0], 2), widened(logits.dtype)), ctx.empty((), INT64)
        ctx.launch("cross_entropy", (loss, stats, count), (logits, targets), self.params)
        ctx.save(logits, targets, stats, count)
        if self.empty_mean_is_nan and self.reduction == "mean":
            return ctx.map("where", ctx.output(), count, loss, nan)
        return ctx.reshape(loss, ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> Gradients:
        if not self._is_plain(ctx.inputs):
            return super().backward(ctx, grad)
        saved = ctx.saved
        grad = grad if self.reduces else flattened(ctx, grad)
        dlogits = ctx.empty(*saved[0].spec)
        ctx.launch("cross_entropy_grad", (dlogits,), (*saved, grad), self.params)
        return ctx.reshape(dlogits, ctx.inputs[0].shape), None, None


class SelectedLogProb(CrossEntropy):
    takes_probabilities = False

    def define(self, ctx: Context, *operands: Any) -> list[Value]:
        losses, check = super().define(ctx, *operands)
        return [-losses, check]

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        loss = super().forward(ctx, *operands)
        return ctx.map("negative", loss, loss)

    def backward(self, ctx: Context, grad: Tensor) -> Gradients:
        return super().backward(ctx, ctx.map("negative", ctx.output(), grad))


class NllLoss(WeightedCrossEntropy):
    """The same definition without the softmax, and no fast path."""

    kernels = ()
    takes_probabilities = False

    def log_probabilities(self, rows: Value) -> Value:
        return rows

    def by_definition(self, ctx: Context) -> bool:
        return True


# It is a tuple because a harness would ask for an array's gradient, which PyTorch refuses here.
_WEIGHT = 0.5, 2.0, 1.25
_DIFFERS = "The classes are the last axis. A mean with every target ignored is 0 and not NaN."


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


def _weighted_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _loss_samples(rng)
    yield Sample(rng.normal(size=(4, 3)), np.array([2, -100, 0, 2]), weight=_WEIGHT)


def _cross_entropy_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _weighted_samples(rng)
    logits, ids = rng.normal(size=(2, 2, 3)), np.array([[2, 1], [0, 2]])
    probabilities = rng.dirichlet(np.ones(3), size=(2, 2))
    yield Sample(logits, ids, 1, "none", label_smoothing=0.3)
    yield Sample(logits, ids, 1, weight=_WEIGHT, label_smoothing=0.1)
    yield Sample(logits, probabilities)
    yield Sample(logits, probabilities, reduction="none", weight=_WEIGHT, label_smoothing=0.2)
    yield Sample(logits, probabilities, reduction="sum", weight=rng.uniform(0.5, 2, 3))


def _twin(function: str) -> Any:
    def twin(
        torch: Any,
        logits: Any,
        targets: Any,
        ignore_index: int = -100,
        reduction: str = "mean",
        weight: Any = None,
        **options: Any,
    ) -> Any:
        rows = logits.reshape(-1, logits.shape[-1])
        targets = targets.reshape(rows.shape if targets.is_floating_point() else -1)
        weight = None if weight is None else torch.as_tensor(weight, dtype=logits.dtype)
        options |= {"ignore_index": ignore_index, "reduction": reduction}
        loss = getattr(torch.nn.functional, function)(rows, targets, weight, **options)
        return loss.reshape(logits.shape[:-1]) if loss.ndim else loss

    return twin


@register(
    _cross_entropy_samples, _twin("cross_entropy"), tolerance="accumulating", differs=_DIFFERS
)
def cross_entropy(
    logits: Any,
    targets: Any,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    weight: Any = None,
    label_smoothing: float = 0.0,
) -> Value:
    """-log_softmax(logits)[target] over the last axis. A row whose target is `ignore_index` has no
    loss and no gradient, and does not count in the mean.

    Float targets are probabilities, in the shape of the logits. `label_smoothing` moves that share
    of each target evenly onto all classes. `weight` scales each class's term. The mean divides by
    the sum of the targets' weights or, for probabilities, by the number of rows.
    """
    op = CrossEntropy("cross_entropy", ignore_index, reduction, label_smoothing)
    return apply(op, logits, targets, weight, optional=(2,))


@register(_weighted_samples, _twin("nll_loss"), tolerance="accumulating", differs=_DIFFERS)
def nll_loss(
    log_probs: Any,
    targets: Any,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    weight: Any = None,
) -> Value:
    """`cross_entropy` of class numbers, from log-probabilities in place of logits."""
    op = NllLoss("nll_loss", ignore_index, reduction)
    return apply(op, log_probs, targets, weight, optional=(2,))


def _selected_twin(torch: Any, logits: Any, ids: Any, **options: Any) -> Any:
    return -_twin("cross_entropy")(torch, logits, ids, reduction="none", **options)


def _selected_and_empty(rng: np.random.Generator) -> Iterator[Sample]:
    yield from _selected_samples(rng)
    yield Sample(rng.normal(size=(0, 3)), np.zeros(0, "int64"))


@register(_selected_and_empty, _selected_twin, tolerance="accumulating")
def selected_log_prob(logits: Any, ids: Any, ignore_index: int | None = None) -> Value:
    """log_softmax(logits)[id] over the last axis, without the whole log_softmax in memory. It has
    the same bits as minus the unreduced `cross_entropy`."""
    return apply(
        SelectedLogProb("selected_log_prob", ignore_index, "none"), logits, ids, None, optional=(2,)
    )
