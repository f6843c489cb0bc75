"""Losses that compare each element with its own target."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import float_type
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import widened
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.activation import sigmoid, softplus
from graph.ops.arguments import REDUCTIONS, check_bool, check_choice, check_nonnegative
from graph.ops.cast import round_once
from graph.ops.common import broadcast_shapes
from graph.ops.elementwise import Elementwise
from graph.ops.exponential import exp, log
from graph.ops.reduction import Mean
from graph.ops.samples import NONZERO, POSITIVE, between, fractions
from graph.ops.selection import clip, where

__all__ = [
    "binary_cross_entropy_with_logits",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "smooth_l1_loss",
]


def _check_paired(shape: Shape, x: Any, targets: Any) -> None:
    """Refuses shapes such as (n, 1) and (n,), which broadcast to more losses than either has."""
    shapes = [it.shape if isinstance(it, Tensor) else () for it in (x, targets)]
    if shape not in shapes:
        raise GraphError(
            f"predictions of shape {shapes[0]} and targets of shape {shapes[1]} would give "
            f"losses of shape {shape}: reshape one to match the other"
        )


class Loss(Elementwise):
    """Of bfloat16 it gives float32, so that a loss rounds only once, after its reduction."""

    def result_type(self, operands: Sequence[Any]) -> np.dtype:
        return widened(float_type(*operands))

    def infer(self, *operands: Any) -> Spec:
        spec = super().infer(*operands)
        _check_paired(spec.shape, *operands[:2])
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
_NO_OUTER_PAIRS = (
    "Shapes such as (n, 1) and (n,), which would pair every row with every target, raise."
)


def _difference(x: Any, targets: Any, name: str) -> Value:
    return apply(Loss(name, "subtract(x, t)", x="g", t="negative(g)"), x, targets)


def reduced(losses: Value, reduction: str, name: str) -> Value:
    check_choice(reduction, REDUCTIONS, f"{name}: reduction")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _finished(losses: Value, reduction: str, name: str, *operands: Any) -> Value:
    return round_once(name, reduced(losses, reduction, name), *operands)


def _mse_samples(rng: np.random.Generator) -> Iterator[Sample]:
    for reduction in ("mean", "sum", "none"):
        yield Sample(NONZERO(rng, (3, 7)), NONZERO(rng, (3, 7)), reduction=reduction)
    yield Sample(NONZERO(rng, (2, 19)), NONZERO(rng, (19,)))
    yield Sample(NONZERO(rng, (0, 3)), NONZERO(rng, (0, 3)), reduction="sum")


def _twin(function: str) -> Any:
    def twin(torch: Any, x: Any, targets: Any, **options: Any) -> Any:
        return getattr(torch.nn.functional, function)(x, targets.expand_as(x), **options)

    return twin


@register(_mse_samples, _twin("mse_loss"), tolerance="accumulating", differs=_NO_OUTER_PAIRS)
def mse_loss(x: Any, targets: Any, reduction: str = "mean") -> Value:
    """The squared error. `reduction` is "mean", "sum" or "none"."""
    return _finished(apply(_SQUARED_ERROR, x, targets), reduction, "mse_loss", x, targets)


def _distance_samples(rng: np.random.Generator, **threshold: float) -> Iterator[Sample]:
    """No difference is near 0 or a multiple of 0.5, where the losses have their kinks."""
    x, targets = fractions(0.3, 0.4), fractions(0.0, 0.2)
    yield Sample(x(rng, (3, 7)), targets(rng, (3, 7)))
    yield Sample(x(rng, (2, 9)), targets(rng, (9,)), reduction="none", **threshold)
    yield Sample(x(rng, (0, 3)), targets(rng, (0, 3)), reduction="sum")


@register(_distance_samples, _twin("l1_loss"), tolerance="accumulating", differs=_NO_OUTER_PAIRS)
def l1_loss(x: Any, targets: Any, reduction: str = "mean") -> Value:
    """The absolute error."""
    return _finished(abs(_difference(x, targets, "l1_loss")), reduction, "l1_loss", x, targets)


def _with_width(name: str, formula: str, grad: Callable[..., Value]) -> Loss:
    """A loss that is a parabola up to an error of `width`."""
    partials = {"x": f"{formula}_grad(g, x, t, width)", "t": f"{formula}_grad(g, t, x, width)"}
    defined = {operand: (call, grad) for operand, call in partials.items()}
    return Loss(name, f"{formula}(x, t, width)", **defined, width=None)


_HUBER = _with_width("huber_loss", "huber", lambda g, x, t, w: g * clip(x - t, -w, w))
_SMOOTH_L1 = _with_width(
    "smooth_l1_loss", "smooth_l1", lambda g, x, t, w: g * (clip(x - t, -w, w) / w)
)


@register(
    partial(_distance_samples, delta=2.5),
    _twin("huber_loss"),
    tolerance="accumulating",
    differs=_NO_OUTER_PAIRS,
)
def huber_loss(x: Any, targets: Any, reduction: str = "mean", delta: float = 1.0) -> Value:
    """Half the squared error up to an error of `delta`, and from there a line of that slope."""
    if not (delta := check_nonnegative(delta, "huber_loss: delta")):
        raise GraphError("huber_loss: delta must be above 0")
    return _finished(apply(_HUBER, x, targets, delta), reduction, "huber_loss", x, targets)


@register(
    partial(_distance_samples, beta=1.5),
    _twin("smooth_l1_loss"),
    tolerance="accumulating",
    differs=_NO_OUTER_PAIRS,
)
def smooth_l1_loss(x: Any, targets: Any, reduction: str = "mean", beta: float = 1.0) -> Value:
    """`huber_loss` with a delta of `beta`, divided by `beta`. At 0 it is `l1_loss`."""
    beta = check_nonnegative(beta, "smooth_l1_loss: beta")
    name = _SMOOTH_L1.name
    losses = apply(_SMOOTH_L1, x, targets, beta) if beta else abs(_difference(x, targets, name))
    return _finished(losses, reduction, name, x, targets)


class _BatchMean(Mean):
    """The sum of all elements, divided by the size of the first axis."""

    def layout(self, shape: Shape) -> tuple[tuple[int, ...], Shape, int]:
        axes, kept, _ = super().layout(shape)
        return axes, kept, shape[0] if shape else 1


class _Divergence(Composite):
    """Each element's term of `kl_div`. Of bfloat16 it gives float32, as a `Loss` does."""

    name = "kl_div"
    floats = (0, 1)

    def __init__(self, log_target: bool) -> None:
        self.log_target = log_target

    def stored_type(self, operands: Sequence[Any]) -> np.dtype:
        return widened(super().stored_type(operands))

    def infer(self, x: Tensor, targets: Tensor) -> Spec:
        shape = broadcast_shapes(x.shape, targets.shape)
        _check_paired(shape, x, targets)
        return Spec(shape, x.dtype)

    def define(self, ctx: Context, x: Operand, targets: Operand) -> Value:
        if self.log_target:
            absent = targets == -inf
            return exp(targets) * where(absent, 0, targets - x)
        absent = targets == 0
        return targets * where(absent, 0, log(where(absent, 1, targets)) - x)


def _divergence_samples(rng: np.random.Generator) -> Iterator[Sample]:
    x, targets = between(-3, 0), between(0.1, 1)
    yield Sample(x(rng, (3, 7)), targets(rng, (3, 7)), reduction="batchmean")
    yield Sample(x(rng, (2, 5)), targets(rng, (5,)), reduction="none")
    yield Sample(x(rng, (2, 3)), x(rng, (2, 3)), reduction="sum", log_target=True)
    yield Sample(x(rng, (0, 3)), targets(rng, (0, 3)), reduction="sum")


@register(
    _divergence_samples,
    _twin("kl_div"),
    tolerance="accumulating",
    differs=f"A probability of zero has no loss and no gradient, never NaN. {_NO_OUTER_PAIRS}",
)
def kl_div(x: Any, targets: Any, reduction: str = "mean", log_target: bool = False) -> Value:
    """targets * (log(targets) - x), for log-probabilities `x`. With `log_target`, the targets are
    logarithms too. The reduction "batchmean" divides the sum by the first axis alone, which gives
    the mean divergence of a batch."""
    check_choice(reduction, (*REDUCTIONS, "batchmean"), "kl_div: reduction")
    losses = apply(_Divergence(check_bool(log_target, "kl_div: log_target")), x, targets)
    if reduction == "batchmean":
        losses, reduction = apply(_BatchMean(None, False), losses), "none"
    return _finished(losses, reduction, "kl_div", x, targets)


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
    return _finished(losses, reduction, _LOGISTIC.name, logits, targets, weight, pos_weight)
