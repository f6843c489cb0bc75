"""Attention that is written out, and arguments of the fused op that have a cheaper form.

A query whose keys are all hidden by -inf gives zeros, as in the fused op, where a softmax that is
written out gives NaN.
"""

from __future__ import annotations

from itertools import permutations
from math import inf, isfinite
from typing import Any

import torch

from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.rewrites.matching import Both, Match, Named, Op, Pattern, Tensor, number_of, op_of
from graph.torch.rewrites.replacing import Emitter, replaces
from graph.torch.rewrites.scores import Matmul, Regrouped, Scores

_FUSED = aten.scaled_dot_product_attention
_AND = aten.__and__, aten.bitwise_and, aten.logical_and
_FAR_BELOW = -1e8
"""A key whose score is set to this or less gets no weight beside a key that keeps its score."""

_SOFTMAX = Both(
    Tensor("softmax"),
    Op(aten.softmax, self=Scores(), dim=Named("dim"), dtype=Named("dtype")),
)
_DROPOUT = Op(aten.dropout, input=Regrouped(_SOFTMAX), p=Named("p"), train=True)
_ATTENTION = Matmul("second", Both(Tensor("weights"), Regrouped(_DROPOUT | _SOFTMAX)), Tensor("v"))


class _Terms:
    """The scores so far: `scale * q @ k + bias` where they are `seen`, and `fill` elsewhere. Every
    tensor broadcasts to the axes `batch` and two more."""

    def __init__(self, found: Match, emit: Emitter) -> None:
        self.emit, product = emit, found["product"]
        shapes = [product.shape, *[step.root.shape for step in found["steps"]]]
        self.batch = max(shapes, key=len)[:-2]
        q, k, last = found["q"], found["k"], product.ndim - 1
        left, right, _ = found["first"] or [[*range(product.ndim)]] * 3
        self.q = self.regrouped(emit.permute(q, left), product)
        self.k = self.regrouped(emit.permute(k, [*right[:-2], right[last], right[-2]]), product)
        self.scale = found["q scale"] * found["k scale"]
        self.bias: Any = None
        self.seen: Any = None
        self.fill = -inf
        if found["bias"] is not None:  # of baddbmm, which does not read it if beta is zero
            self.scale *= number_of(found["alpha"])
            if beta := number_of(found["beta"]):
                self._add(self.regrouped(found["bias"], product), beta)

    def regrouped(self, x: Var, scores: Var) -> Var:
        """For a tensor whose leading axes broadcast to those of these scores."""
        if scores.shape[:-2] == self.batch or x.ndim <= 2:
            return x
        whole = self.emit.expand(x, (*scores.shape[:-2], *x.shape[-2:]))
        return self.emit.reshape(whole, (*self.batch, *x.shape[-2:]))

    def take(self, step: Match) -> bool:
        """False if the scores no longer have this form."""
        emit, op = self.emit, op_of(step.root)
        if (scale := step["scale"]) is not None:
            self.scale, self.fill = self.scale * scale, self.fill * scale
            self.bias = self.bias and emit(aten.mul.Tensor, self.bias, scale)
            return scale > 0
        if (factor := step["factor"]) is not None:
            self.q = emit(op.Tensor, self.q, self.regrouped(factor, step.root))
            return self.bias is None and self.seen is None
        if (bias := step["bias"]) is not None:
            alpha = 1 if step["alpha"] is None else number_of(step["alpha"])
            self._add(self.regrouped(bias, step.root), alpha * (1 if op is aten.add else -1))
            return True
        mask = self.regrouped(step["seen"] or step["hidden"], step.root)
        seen = mask if step["seen"] else self._logic(aten.logical_not, mask)
        earlier, self.fill = self.fill, number_of(step["fill"])
        if self.seen is None:
            self.seen = seen
            return mask.dtype == torch.bool
        self.seen = self._logic(aten.logical_and, self.seen, seen)
        return self.fill == earlier

    def _add(self, bias: Var, weight: float) -> None:
        bias = self.emit(aten.mul.Tensor, bias, weight)
        self.bias = bias if self.bias is None else self.emit(aten.add.Tensor, self.bias, bias)

    def _logic(self, op: Any, *masks: Var) -> Var:
        return self.emit(op.default, *masks, dtype=torch.bool)

    def finish(self) -> bool:
        """Leaves at most one of `seen` and `bias`, and a `fill` of -inf. False if it cannot."""
        emit, seen = self.emit, self.seen
        if seen is not None and self.fill != -inf:
            # A bias may put the other keys lower still, as that of padding does.
            if not self.fill <= _FAR_BELOW or self.bias is not None:
                return False
            # A query with every key hidden weighs them all alike, as a query of zeros does.
            rows = (*seen.shape[:-1], 1)[: seen.ndim]
            sees = emit(aten.any.dim, seen, -1, True, shape=rows, dtype=torch.bool)
            self.q = emit(aten.where.ScalarOther, sees, self.q, 0.0)
            self.seen = self._logic(aten.logical_or, seen, self._logic(aten.logical_not, sees))
        elif seen is not None and self.bias is not None:
            self.seen, self.bias = None, emit(aten.where.ScalarOther, seen, self.bias, -inf)
        return isfinite(self.scale)


@replaces(_ATTENTION, aten.matmul, aten.bmm, aten.mm, aten.einsum)
def attention(found: Match, emit: Emitter) -> Var | None:
    weights, softmax, (left, right, result) = found["weights"], found["softmax"], found["second"]
    in_order = [[*range(len(it))] == it for it in (left, *(found["first"] or ())[2:])]
    shape = [found.root.shape[result.index(axis)] for axis in range(len(result))]
    if not all(in_order) or found["dim"] % softmax.ndim != softmax.ndim - 1:
        return None
    if tuple(shape[:-2]) != weights.shape[:-2] or 0 in (found["q"].size, found["k"].size):
        return None
    terms = _Terms(found, emit)
    if not (all(map(terms.take, found["steps"])) and terms.finish()):
        return None
    v = terms.regrouped(emit.permute(found["v"], right), weights)
    operands = terms.q, terms.k, v, terms.seen or terms.bias, found["p"] or 0.0
    out = emit(_FUSED.default, *operands, scale=terms.scale, shape=(*terms.batch, *shape[-2:]))
    return emit.permute(emit.reshape(out, shape), result)


def _fused(**patterns: Pattern) -> Pattern:
    names = [it.name for it in _FUSED.default._schema.arguments]
    return Op(_FUSED, **({name: Named(name) for name in names} | patterns))


def _fused_again(found: Match, emit: Emitter, **changes: Any) -> Var:
    assert found.root.call is not None
    return emit(_FUSED.default, **(found.root.call.args | changes), shape=found.root.shape)


class _Repeated(Pattern):
    """A tensor (..., heads, time, dim) with each head several times in a row."""

    def __init__(self, name: str) -> None:
        heads, anything = Tensor(name), Named(f"{name} size")
        spread = Op(aten.unsqueeze, self=heads, dim=Named(f"{name} axis"))
        spread = Op(aten.expand, self=spread, size=anything)
        self.name = name
        self._forms = Op(aten.reshape, self=spread, shape=Named(f"{name} shape")) | Op(
            aten.repeat_interleave,
            self=heads,
            repeats=Named(f"{name} repeats", lambda it: isinstance(it, int)),
            dim=Named(f"{name} dim"),
        )

    def match(self, item: Any, found: Match) -> Any:
        for match in self._forms.match(item, found):
            old, new, axis = match[self.name].shape, item.shape, match[f"{self.name} axis"]
            if not (len(old) == len(new) > 2 and (old[:-3], old[-2:]) == (new[:-3], new[-2:])):
                continue
            spread = (*old[:-2], new[-3] // old[-3], *old[-2:])
            if axis is None or (
                axis in (-3, len(old) - 2) and item.call.operands[0].shape == spread
            ):
                yield match


@replaces(_fused(key=_Repeated("k"), value=_Repeated("v")), _FUSED)
def grouped_queries(found: Match, emit: Emitter) -> Var | None:
    q, k, v = found["query"], found["k"], found["v"]
    if q.ndim != k.ndim or k.shape[:-2] != v.shape[:-2] or q.shape[-3] % k.shape[-3]:
        return None
    return _fused_again(found, emit, key=k, value=v, enable_gqa=True)


@replaces(_fused(attn_mask=Named("mask", lambda it: it is not None)), _FUSED)
def constant_mask(found: Match, emit: Emitter) -> Var | None:
    """Drops a mask that hides nothing, or that hides what the flag for causal attention does. It
    may be one side of an `&`, whose other side then stays, and is often far smaller."""
    mask = found["mask"]
    sides = [(mask, None)]
    if op_of(mask) in _AND and [it.dtype for it in mask.call.operands] == [torch.bool] * 2:
        sides = [*permutations(mask.call.operands)]
    for side, rest in sides:
        if (seen := _seen(side)) is None or (rest and rest.ndim < 2):
            continue
        if seen.all():
            return _fused_again(found, emit, attn_mask=rest)
        causal = torch.ones(found.root.shape[-2], found["key"].shape[-2], dtype=torch.bool).tril()
        if (seen == causal).all():
            return _fused_again(found, emit, attn_mask=rest, is_causal=True)
    return None


def _seen(mask: Var) -> torch.Tensor | None:
    """For a constant that does nothing but hide keys."""
    if (values := mask.constant) is None or mask.requires_grad:
        return None
    if mask.dtype == torch.bool:
        return values
    return values == 0 if ((values == 0) | (values <= _FAR_BELOW)).all() else None
