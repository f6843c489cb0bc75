"""Cross-entropy in full: with class weights, label smoothing, or targets that are probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand, evaluate, full
from graph.core.leaves import apply
from graph.core.op import Gradients, float_type
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64, is_float
from graph.engines.errors import GraphError
from graph.engines.modes import LossReduction
from graph.engines.program import Program
from graph.engines.tensor import Spec, Tensor
from graph.ops.arguments import REDUCTIONS, check_choice, check_int, check_nonnegative
from graph.ops.common import as_rows, flattened, reduce
from graph.ops.gather import Scattered, take_along_axis
from graph.ops.host_checks import CheckIndices
from graph.ops.selection import where
from graph.ops.softmax import log_softmax
from graph.ops.take import take

_LOWEST = -(2**63)
# The sum over the classes takes the rows in up to this many blocks, of at least this many elements.
_MOST_BLOCKS, _LEAST_BLOCK = 8, 2**16


class _Terms(NamedTuple):
    """With s = -log_softmax(logits), a row's loss is picked * s[target] + sum(spread * s). The
    fields are all values or all tensors. `picked` and `spread` are None where they are zero."""

    kept: Any
    """(rows, 1): whether the row counts."""
    target: Any
    """(rows, 1), with 0 for a row that is ignored."""
    picked: Any
    """(rows, 1): the weight of the target class."""
    spread: Any
    """(rows, classes), or (classes,) for all rows: the weights from smoothing or probabilities."""
    divisor: Any
    """(): what the mean divides by."""

    def map(self, convert: Any) -> _Terms:
        """`convert` takes and gives the list of the terms that are not None."""
        converted = iter(convert([term for term in self if term is not None]))
        return _Terms(*[None if term is None else next(converted) for term in self])


def _operands(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [tensor and Operand(tensor) for tensor in tensors]


@cache
def _weighted_surprisal(dtype: np.dtype) -> Program:
    """((max - logits) + log_sum) * factor"""
    steps = ("subtract", (1, 0)), ("add", (4, 2)), ("multiply", (5, 3))
    return Program(dtype, 4, (), steps, (6,))


@cache
def _logit_gradient(dtype: np.dtype) -> Program:
    """where(kept, (exp((logits - max) - log_sum) * total - spread) * scale, 0)"""
    softmax = ("subtract", (0, 1)), ("subtract", (8, 2)), ("exp", (9,))
    gradient = ("multiply", (10, 3)), ("subtract", (11, 4)), ("multiply", (12, 5))
    return Program(dtype, 7, (0,), (*softmax, *gradient, ("where", (6, 13, 7))), (14,))


class WeightedCrossEntropy(Composite):
    """The operands are the logits, the targets, and the class weights or None. It keeps only the
    logits and each row's statistics, and the log-probabilities never exist whole."""

    kernels: tuple[str, ...] = ("cross_entropy",)
    floats = (0, 2)
    takes_probabilities = True
    empty_mean_is_nan = False
    """Whether a mean of no rows is 0 / 0. Its gradient is 0 either way."""

    def __init__(
        self, name: str, ignore_index: int | None, reduction: str, smoothing: float = 0.0
    ) -> None:
        check_choice(reduction, REDUCTIONS, f"{name}: reduction")
        what = f"{name}: ignore_index"
        ignored = _LOWEST if ignore_index is None else check_int(ignore_index, what)
        if not _LOWEST <= ignored < -_LOWEST:
            raise GraphError(f"{what} {ignored} does not fit int64")
        self.name, self.ignored, self.reduction = name, ignored, reduction
        self.reduces = reduction != "none"
        self.smoothing = check_nonnegative(smoothing, f"{name}: label_smoothing", most=1)

    def casts(self, operands: Sequence[Any]) -> dict[int, np.dtype]:
        if not (self.takes_probabilities and is_float(getattr(operands[1], "dtype", INT64))):
            return super().casts(operands)
        given = {i: x for i, x in enumerate(operands) if x is not None}
        dtype = float_type(*given.values())
        return {i: dtype for i, x in given.items() if getattr(x, "dtype", BOOL) != dtype}

    def infer(self, logits: Tensor, targets: Tensor, weight: Tensor | None) -> Spec:
        if not logits.shape:
            raise GraphError("the classes are the last axis of the logits, which have shape ()")
        if self.takes_probabilities and is_float(targets.dtype):
            self._check_probabilities(logits, targets)
        elif targets.dtype != INT64:
            raise GraphError(f"targets are class numbers, so integers, not {targets.dtype}")
        elif targets.shape != logits.shape[:-1]:
            raise GraphError(
                f"logits of shape {logits.shape}, with the classes last, need targets of shape "
                f"{logits.shape[:-1]}, not {targets.shape}"
            )
        if weight is not None and weight.shape != logits.shape[-1:]:
            raise GraphError(
                f"logits of shape {logits.shape}, with the classes last, need a weight of shape "
                f"{logits.shape[-1:]}, not {weight.shape}"
            )
        return Spec(() if self.reduces else logits.shape[:-1], logits.dtype)

    def _check_probabilities(self, logits: Tensor, targets: Tensor) -> None:
        if targets.shape != logits.shape:
            raise GraphError(
                f"targets are integers, or probabilities in the logits' shape {logits.shape}, "
                f"not {targets.dtype} of shape {targets.shape}"
            )
        if self.ignored >= 0:
            raise GraphError(
                f"ignore_index={self.ignored} needs targets that are class numbers, not "
                f"{targets.dtype} probabilities"
            )

    def _terms(self, logits: Spec, targets: Operand, weight: Operand | None) -> _Terms:
        rows, classes, dtype = prod(logits.shape[:-1]), logits.shape[-1], logits.dtype
        uniform = self.smoothing / max(classes, 1)
        # Without `astype`, a constant that was a list would be scaled in float32.
        factors = None if weight is None else weight.astype(dtype)
        if is_float(targets.dtype):
            spread = targets.astype(dtype).reshape(rows, classes)
            spread = spread * (1 - self.smoothing) + uniform if self.smoothing else spread
            spread = spread if factors is None else spread * factors
            every_row, first_class = full((rows, 1), BOOL, 1), full((rows, 1), INT64, 0)
            count = rows if self.empty_mean_is_nan else max(rows, 1)
            return _Terms(every_row, first_class, None, spread, full((), dtype, count))
        column = targets.reshape(rows, 1)
        kept = column != self.ignored
        target = where(kept, column, 0)
        if factors is None or not classes:
            picked, spread = kept.astype(dtype), full((classes,), dtype, uniform)
        else:
            # This lookup may run before the targets are checked, and must not be what refuses one.
            inside = where((target >= 0) & (target < classes), target, 0)
            picked, spread = where(kept, take(factors, inside), 0), factors * uniform
        divisor = picked.sum()
        divisor = divisor if self.empty_mean_is_nan else where(kept.sum() == 0, 1, divisor)
        if not self.smoothing:
            return _Terms(kept, target, picked, None, divisor)
        return _Terms(kept, target, picked * (1 - self.smoothing), spread, divisor)

    def _loss(self, logits: Spec, terms: _Terms, at_target: Any, spread_sum: Any) -> Value:
        """From the two parts of each row's loss, as (rows, 1)."""
        losses = spread_sum
        if terms.picked is not None:
            losses = terms.picked * at_target
            losses = where(terms.kept, losses if terms.spread is None else losses + spread_sum, 0)
        if self.reduction == "mean":
            return losses.sum() / terms.divisor
        return losses.sum() if self.reduces else losses.reshape(logits.shape[:-1])

    def log_probabilities(self, rows: Value) -> Value:
        return log_softmax(rows)

    def define(
        self, ctx: Context, logits: Operand, targets: Operand, weight: Operand | None
    ) -> list[Value]:
        classes, checks = logits.shape[-1], []
        if not is_float(targets.dtype):
            checks.append(apply(CheckIndices("target", classes, self.ignored), targets))
        terms = self._terms(logits.spec, targets, weight)
        rows = logits.reshape(prod(logits.shape[:-1]), classes)
        # An ignored row may hold NaN, which must reach neither the loss nor the gradient.
        log_probs = self.log_probabilities(where(terms.kept, rows, 0))
        at_target = take_along_axis(log_probs, terms.target) if classes else log_probs
        spread_sum = None
        if terms.spread is not None:
            spread_sum = -(terms.spread * log_probs).sum(1, keepdims=True)
        loss = self._loss(logits.spec, terms, -at_target.sum(1, keepdims=True), spread_sum)
        return [loss, *checks]

    def by_definition(self, ctx: Context) -> bool:
        """The fast path gives the class weights no gradient, and needs a class to look at."""
        return ctx.needs[2] or not ctx.inputs[0].shape[-1]

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        if self.by_definition(ctx):
            return super().forward(ctx, *operands)
        logits, targets, weight = operands
        rows, dtype = as_rows(ctx, logits), logits.dtype
        count, soft = rows.shape[0], is_float(targets.dtype)
        # The plain kernel checks the targets and finds each row's maximum and log-sum. Those do not
        # depend on the target, so class 0 stands in for targets that are probabilities.
        ids = ctx.full((count,), INT64, 0) if soft else flattened(ctx, targets)
        at_target, stats = ctx.empty((count,), dtype), ctx.empty((count, 2), dtype)
        outs = at_target, stats, ctx.empty((), INT64)
        ctx.launch("cross_entropy", outs, (rows, ids), (self.ignored, LossReduction.NONE))
        terms = self._terms(logits.spec, *_operands((targets, weight)))
        terms = terms.map(lambda values: evaluate(ctx, values))
        spread_sum = terms.spread and self._spread_sum(ctx, rows, stats, terms.spread)
        ctx.save(rows, stats, weight if soft and ctx.needs[1] else None, *terms)
        parts = _operands((ctx.reshape(at_target, (count, 1)), spread_sum))
        return evaluate(ctx, [self._loss(logits.spec, terms.map(_operands), *parts)])[0]

    def _spread_sum(self, ctx: Context, rows: Tensor, stats: Tensor, spread: Tensor) -> Tensor:
        count, classes = rows.shape
        sums, spread = ctx.empty((count, 1), rows.dtype), spread.broadcast(rows.shape)
        step = max(-(-count // _MOST_BLOCKS), _LEAST_BLOCK // classes, 1)
        for start in range(0, count, step):
            length = min(step, count - start)
            block = [t.narrow(0, start, length) for t in (rows, stats, spread)]
            terms = self._surprisal(ctx, *block)
            ctx.copy(sums.narrow(0, start, length), reduce(ctx, terms, (1,), (length, 1)))
            del terms
        return sums

    def _surprisal(self, ctx: Context, rows: Tensor, stats: Tensor, factor: Tensor) -> Tensor:
        """-log_softmax(rows) * factor"""
        out = ctx.empty(*rows.spec)
        ins = rows, stats.narrow(1, 0, 1), stats.narrow(1, 1, 1), factor
        ctx.launch("map", (out,), ins, (_weighted_surprisal(rows.dtype),))
        return out

    def backward(self, ctx: Context, grad: Tensor) -> Gradients:
        if self.by_definition(ctx):
            return super().backward(ctx, grad)
        rows, stats, weight, *saved = ctx.saved
        tensors, shape = _Terms(*saved), ctx.inputs[0].shape
        terms = tensors.map(_operands)
        scale = Operand(grad) if self.reduces else Operand(grad).reshape(rows.shape[0], 1)
        scale = scale / terms.divisor if self.reduction == "mean" else scale
        dlogits = dtargets = None
        # The targets' gradient comes first, so that a compiled step can reuse the logits' memory.
        if ctx.needs[1] and terms.picked is None:
            (factor,) = evaluate(ctx, [scale * (1 - self.smoothing)])
            dtargets = self._surprisal(ctx, rows, stats, factor)
            dtargets = ctx.map("multiply", dtargets, dtargets, weight) if weight else dtargets
        if ctx.needs[0]:
            dlogits = self._logit_gradient(ctx, rows, stats, terms, scale)
        return [part and ctx.reshape(part, shape) for part in (dlogits, dtargets, None)]

    def _logit_gradient(
        self, ctx: Context, rows: Tensor, stats: Tensor, terms: _Terms, scale: Value
    ) -> Tensor:
        """scale * (softmax * the row's total weight - the weight of each class)"""
        spread = full((1,), rows.dtype, 0) if terms.spread is None else terms.spread
        total = spread.sum(-1, keepdims=True)
        total = total if terms.picked is None else total + terms.picked
        factors = evaluate(ctx, [total, spread, scale, terms.kept])
        dlogits = ctx.empty(*rows.spec)
        ins = rows, stats.narrow(1, 0, 1), stats.narrow(1, 1, 1), *factors
        ctx.launch("map", (dlogits,), ins, (_logit_gradient(rows.dtype),))
        if terms.picked is not None:
            at_target = evaluate(ctx, [terms.target, where(terms.kept, -terms.picked * scale, 0)])
            Scattered(rows.spec, 1, *at_target).add_to(ctx, dlogits)
        return dlogits
