"""Losses that compare each element with its own target."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import Any

import numpy as np

from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.ops.activation import sigmoid, softplus
from graph.ops.elementwise import Elementwise
from graph.ops.samples import NONZERO, POSITIVE, between

__all__ = ["binary_cross_entropy_with_logits", "mse_loss"]


class Loss(Elementwise):
    def infer(self, *operands: Any) -> Spec:
        spec = super().infer(*operands)
        shapes = [x.shape if isinstance(x, Tensor) else () for x in operands[:2]]
        if spec.shape not in shapes:
            raise GraphError(
                f"predictions of shape {shapes[0]} and targets of shape {shapes[1]} would give "
                f"losses of shape {spec.shape}: reshape one to match the other"
            )
        return spec


class _Weighted(Elementwise):
    def infer(self, *operands: Any) -> Spec:
        try:
            return super().infer(*operands)
        except GraphError as error:
            raise GraphError(f"the losses and the weight do not fit: {error}") from None


def _squared_error_grad(g: Value, a: Value, b: Value) -> Value:
    return g * (2 * (a - b))


def _logistic_grad(g: Value, x: Value, t: Value, w: Value) -> Value:
    return g * ((1 - t) * sigmoid(x) - w * t * sigmoid(-x))


def _log_loss(x: Value) -> Value:
    """-log(sigmoid(x))"""
    return softplus(-x, threshold=inf)


_SQUARED_ERROR = Loss(
    "mse_loss",
    "squared_error(x, t)",
    x=("squared_error_grad(g, x, t)", _squared_error_grad),
    t=("squared_error_grad(g, t, x)", _squared_error_grad),
)
_LOGISTIC = Loss(
    "binary_cross_entropy_with_logits",
    "logistic_loss(x, t, w)",
    x=("logistic_loss_grad(g, x, t, w)", _logistic_grad),
    t=("logistic_loss_grad_t(g, x, w)", lambda g, x, w: g * ((w - 1) * _log_loss(x) - x)),
    w=("logistic_loss_grad_w(g, x, t)", lambda g, x, t: g * (t * _log_loss(x))),
)
_WEIGHTED = _Weighted(_LOGISTIC.name, "multiply(a, b)", a="multiply(g, b)", b="multiply(g, a)")


def _reduced(losses: Value, reduction: str, name: str) -> Value:
    if reduction not in ("none", "sum", "mean"):
        raise GraphError(f"{name}: reduction is 'none', 'sum' or 'mean', not {reduction!r}")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _mse_samples(rng: np.random.Generator) -> Iterator[Sample]:
    for reduction in ("mean", "sum", "none"):
        yield Sample(NONZERO(rng, (3, 7)), NONZERO(rng, (3, 7)), reduction=reduction)
    yield Sample(NONZERO(rng, (2, 19)), NONZERO(rng, (19,)))
    yield Sample(NONZERO(rng, (0, 3)), NONZERO(rng, (0, 3)), reduction="sum")


def _mse_twin(torch: Any, x: Any, targets: Any, **options: Any) -> Any:
    return torch.nn.functional.mse_loss(x, targets.expand_as(x), **options)


@register(
    _mse_samples,
    _mse_twin,
    tolerance="accumulating",
    differs="Shapes such as (n, 1) and (n,), which would pair every row with every target, raise.",
)
def mse_loss(x: Any, targets: Any, reduction: str = "mean") -> Value:
    """The squared error. `reduction` is "mean", "sum" or "none"."""
    return _reduced(apply(_SQUARED_ERROR, x, targets), reduction, "mse_loss")


def _logistic_samples(rng: np.random.Generator) -> Iterator[Sample]:
    targets = between(0, 1)
    for reduction in ("mean", "sum", "none"):
        yield Sample(NONZERO(rng, (3, 7)), targets(rng, (3, 7)), reduction=reduction)
    weights = {"weight": POSITIVE(rng, (2, 1)), "pos_weight": POSITIVE(rng, (19,))}
    yield Sample(NONZERO(rng, (2, 19)), targets(rng, (2, 19)), **weights)
    yield Sample(NONZERO(rng, (0, 3)), targets(rng, (0, 3)), reduction="sum")


def _logistic_twin(torch: Any, x: Any, targets: Any, **options: Any) -> Any:
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    if "weight" not in options:
        return loss(x, targets, **options)
    # PyTorch gives its weights no gradient, so here they are applied outside its loss.
    each = [loss(x, torch.full_like(x, label), reduction="none") for label in (0, 1)]
    losses = (1 - targets) * each[0] + options["pos_weight"] * targets * each[1]
    return (options["weight"] * losses).mean()


@register(_logistic_samples, _logistic_twin, tolerance="accumulating")
def binary_cross_entropy_with_logits(
    logits: Any, targets: Any, weight: Any = None, reduction: str = "mean", pos_weight: Any = None
) -> Value:
    """Targets are probabilities. `weight` scales each loss, and `pos_weight` its positive term."""
    losses = apply(_LOGISTIC, logits, targets, 1 if pos_weight is None else pos_weight)
    if weight is not None:
        losses = apply(_WEIGHTED, losses, weight)
    return _reduced(losses, reduction, _LOGISTIC.name)
