"""The two products in the definition of attention, where a masked pair has no effect at all.

A plain matmul would multiply a masked NaN by zero, and so spread it. The gradient of each product
is written with the two of them, so the same holds for gradients of every order.
"""

from __future__ import annotations

from math import inf, nan

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.tensor import Spec, Tensor
from graph.ops.selection import where
from graph.ops.view import swapaxes


def _transposed(x: Value) -> Value:
    return swapaxes(x, -1, -2)


class _MaskedScores(Composite):
    name = "masked_scores"

    def infer(self, a: Tensor, b: Tensor, seen: Tensor) -> Spec:
        return Spec(seen.shape, a.dtype)

    def define(self, ctx: Context, a: Operand, b: Operand, seen: Operand) -> Value:
        return where(seen, a @ _transposed(b), 0)

    def vjp(
        self, ctx: Context, grad: Operand, a: Operand, b: Operand, seen: Operand
    ) -> tuple[Value, Value]:
        return masked_product(grad, b, seen), masked_product(
            _transposed(grad), a, _transposed(seen)
        )


class _MaskedProduct(Composite):
    name = "masked_product"

    def infer(self, weights: Tensor, x: Tensor, seen: Tensor) -> Spec:
        return Spec((*seen.shape[:-1], x.shape[-1]), x.dtype)

    def define(self, ctx: Context, weights: Operand, x: Operand, seen: Operand) -> Value:
        kept, finite = where(seen, weights, 0), abs(x) < inf
        # The terms that are not finite are counted apart. Their sum is an infinity if they all
        # are infinities of one sign, and is otherwise NaN.
        count = seen @ ~finite
        signs = ((kept > 0) - (kept < 0)) @ ((x == inf) - (x == -inf))
        rest = where(count == 0, 0, where(abs(signs) == count, signs * inf, nan))
        return kept @ where(finite, x, 0) + rest

    def vjp(
        self, ctx: Context, grad: Operand, weights: Operand, x: Operand, seen: Operand
    ) -> tuple[Value, Value]:
        dx = masked_product(_transposed(weights), grad, _transposed(seen))
        return masked_scores(grad, x, seen), dx


def masked_scores(a: Value, b: Value, seen: Value) -> Value:
    """`a @ b.T` where `seen` (..., m, n) is true, else zero. a is (..., m, d) and b (..., n, d)."""
    return apply(_MaskedScores(), a, b, seen)


def masked_product(weights: Value, x: Value, seen: Value) -> Value:
    """`weights @ x`, without the terms where `seen`, which has the weights' shape, is false."""
    return apply(_MaskedProduct(), weights, x, seen)
