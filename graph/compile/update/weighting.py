"""The mean of gradients by each call's weight, which equals the gradient of one large batch."""

from __future__ import annotations

import numpy as np

from graph.compile.record.recorder import Gradients, Recorder
from graph.compile.update.assertions import assertion, raised_by
from graph.compile.update.window import sum_spec
from graph.core.context import Context
from graph.core.parameter import Parameter
from graph.engines.dtypes import BOOL, FLOAT64, INT64
from graph.engines.errors import BadIndexError, GraphError
from graph.engines.tensor import Tensor

_LABEL = "the check of the weight"


class Weighting:
    """Two transforms, between which the gradients are summed over calls and ranks. The weight
    goes through those sums as the gradient of one more parameter, `total`."""

    def __init__(self) -> None:
        self.total = Parameter(np.zeros((), FLOAT64), "weight")

    def multiply(self, recorder: Recorder, grads: Gradients) -> Gradients:
        if recorder.weight is None:  # a flush has no call of its own
            return grads
        ctx, weight = recorder.ctx, _checked(recorder, recorder.weight)
        # A mean over no tokens is NaN, and in one large batch those would have added nothing.
        counts = ctx.map("not_equal", ctx.empty((), BOOL), weight, 0.0, dtype=FLOAT64)
        factors, weighted = _for_each(ctx, grads, weight), {self.total: weight}
        for p, grad in grads.items():
            product = ctx.map("multiply", ctx.empty(*sum_spec(p)), grad, factors[p])
            weighted[p] = ctx.map("where", ctx.empty(*product.spec), counts, product, p.no_gradient)
        return weighted

    def divide(self, recorder: Recorder, grads: Gradients) -> Gradients:
        if not recorder.variant.calls:
            return grads
        ctx, total = recorder.ctx, grads.pop(self.total)
        is_zero = ctx.map("equal", ctx.empty((), BOOL), total, 0.0, dtype=FLOAT64)
        total = ctx.map("where", ctx.empty((), FLOAT64), is_zero, 1.0, total)
        totals = _for_each(ctx, grads, total)
        return {
            p: ctx.map("divide", ctx.empty(*grad.spec), grad, totals[p])
            for p, grad in grads.items()
        }


def _for_each(ctx: Context, grads: Gradients, number: Tensor) -> dict[Parameter, Tensor]:
    """The number in the dtype of each parameter's sum."""
    dtypes = {p: sum_spec(p).dtype for p in grads}
    casts = {dtype: ctx.cast(number, dtype) for dtype in dict.fromkeys(dtypes.values())}
    return {p: casts[dtype] for p, dtype in dtypes.items()}


def _checked(recorder: Recorder, weight: Tensor) -> Tensor:
    """The weight as float64, after an assertion that it is not negative."""
    ctx = recorder.ctx
    if weight.size != 1:
        raise GraphError(
            f"weight must be one number, such as a count, but has shape {weight.shape}"
        )
    weight = ctx.cast(ctx.reshape(weight, ()), FLOAT64)
    negative = ctx.map("less", ctx.empty((), INT64), weight, 0.0, dtype=FLOAT64)
    checked, tracer = ctx.empty((), FLOAT64), recorder.tracer
    tracer.instructions.append(assertion(checked, negative, weight, _LABEL, tracer.phase))
    return checked


def explain_negative_weight(error: BadIndexError) -> None:
    """Raises the real cause, if that check raised the error."""
    if raised_by(_LABEL, error):
        raise GraphError("this call's weight is negative: it must be 0 or more") from None
