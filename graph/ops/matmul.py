"""Matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import Op, float_type
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import FLOAT32, FLOAT64, widened
from graph.engines.errors import GraphError
from graph.engines.program import single
from graph.engines.tensor import Spec, Tensor
from graph.ops.common import broadcast_shapes, sum_to, unbroadcast
from graph.ops.view import swapaxes

__all__ = ["linear", "matmul"]

_LANES = 8  # of float32, with AVX2
_ADD_BIAS = {dtype: (single("add", dtype, (None, None)),) for dtype in (FLOAT32, FLOAT64)}


def _folded(ctx: Context, x: Tensor) -> Tensor:
    """As (rows, last axis). One tall product is faster than a batch of short ones."""
    shape = x.shape
    return x if len(shape) == 2 else ctx.reshape(x, (prod(shape[:-1]), shape[-1]))


def _product(
    ctx: Context, a: Tensor, b: Tensor, dtype: np.dtype, bias: Tensor | None = None
) -> Tensor:
    left, right = a.shape, b.shape
    # A few columns leave most lanes of a vector idle, as in a narrow first layer's gradient.
    if bias is None and 1 < right[-1] < _LANES <= left[-2] <= left[-1] and _is_transposed(a):
        return _product(ctx, b.swapped(), a.swapped(), dtype).swapped()
    batch = broadcast_shapes(left[:-2], right[:-2]) if len(left) + len(right) > 4 else ()
    out = ctx.empty((*batch, left[-2], right[-1]), dtype)
    if bias is None:
        ctx.launch("matmul", (out,), (a, b), (None,))
    else:
        ctx.launch("matmul", (out,), (a, b, bias), _ADD_BIAS[widened(dtype)])
    return out


def _is_transposed(x: Tensor) -> bool:
    return x.strides[-2] == 1 and x.strides[-1] > 1


def _gradient(ctx: Context, a: Tensor, b: Tensor, dtype: np.dtype, transposed: bool) -> Tensor:
    """`a @ b`, laid out like the operand that it is for. The gradient of `w` in `x @ w.T` then
    arrives contiguous, with no copy. Either layout has the same bits."""
    if transposed:
        return _product(ctx, b.swapped(), a.swapped(), dtype).swapped()
    return _product(ctx, a, b, dtype)


class Matmul(Op):
    name = "matmul"
    floats, narrow = (0, 1), True

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        if not a.ndim or not b.ndim:
            raise GraphError(f"it takes arrays with at least one axis, not {a.shape} and {b.shape}")
        inner = b.shape[-2:][0]
        if a.shape[-1] != inner:
            raise GraphError(
                f"cannot multiply shapes {a.shape} and {b.shape}: "
                f"their inner sizes are {a.shape[-1]} and {inner}"
            )
        try:
            batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except GraphError:
            raise GraphError(
                f"the leading axes of shapes {a.shape} and {b.shape} do not broadcast"
            ) from None
        columns = b.shape[-1:] if b.ndim > 1 else ()
        return Spec((*batch, *a.shape[-2:-1], *columns), float_type(a, b))

    def forward(self, ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        if b.ndim == 1:
            b = ctx.reshape(b, (*b.shape, 1))
        if a.ndim == 1 or b.ndim == 2:
            a = _folded(ctx, a)
        out = _product(ctx, a, b, ctx.spec.dtype)
        needs_a, needs_b = ctx.needs
        if needs_a or needs_b:
            layouts = (a.shape, _is_transposed(a)), (b.shape, _is_transposed(b))
            ctx.save(a if needs_b else None, b if needs_a else None, out.shape, layouts)
        return ctx.reshape(out, ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor | None]:
        a, b, out_shape, layouts = ctx.saved
        grad = ctx.reshape(grad, out_shape)
        grads: list[Tensor | None] = [None, None]
        # `a` is usually the activation, so its gradient comes last, for the reason given in Linear.
        for side in (1, 0):
            if ctx.needs[side]:
                shape, transposed = layouts[side]
                left, right = (a.swapped(), grad) if side else (grad, b.swapped())
                # Products that are about to be summed are not rounded first.
                dtype, is_summed = ctx.inputs[side].dtype, shape[:-2] != out_shape[:-2]
                full = _gradient(
                    ctx, left, right, widened(dtype) if is_summed else dtype, transposed
                )
                summed = unbroadcast(ctx, full, shape)
                grads[side] = ctx.reshape(summed, ctx.inputs[side].shape)
        return grads

    def vjp(self, ctx: Context, grad: Operand, a: Operand, b: Operand) -> tuple[Value, Value]:
        left, right = a.shape, b.shape if b.ndim > 1 else (*b.shape, 1)
        if a.ndim == 1 or len(right) == 2:
            left = prod(left[:-1]), left[-1]
        batch = broadcast_shapes(left[:-2], right[:-2])
        g = grad.reshape((*batch, left[-2], right[-1]))
        da = sum_to(g @ swapaxes(b.reshape(right), -1, -2), (*batch, *left[-2:]), left)
        db = sum_to(swapaxes(a.reshape(left), -1, -2) @ g, (*batch, *right[-2:]), right)
        return da.reshape(a.shape), db.reshape(b.shape)


def _matmul_samples(rng: np.random.Generator) -> Iterator[Sample]:
    for left, right in [
        ((7, 5), (5, 19)),
        ((2, 3, 5), (5, 4)),
        ((3, 5), (2, 5, 4)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((3, 0), (0, 4)),
        ((2, 0, 3), (3, 4)),
        ((0, 2, 3), (1, 3, 4)),
    ]:
        yield Sample(rng.normal(size=left), rng.normal(size=right))


@register(_matmul_samples, lambda torch, a, b: a @ b, tolerance="accumulating")
def matmul(a: Any, b: Any) -> Value:
    """`a @ b` by NumPy's rules: leading axes broadcast, and a 1-D operand is a vector. It computes
    in floats."""
    return apply(Matmul(), a, b)


class Linear(Composite):
    name = "linear"
    floats, narrow = (0, 1, 2), True

    def infer(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Spec:
        if weight.ndim != 2:
            raise GraphError(f"the weight must have shape (out, in), not {weight.shape}")
        outputs, inputs = weight.shape
        if x.shape[-1:] != (inputs,):
            raise GraphError(
                f"an input of shape {x.shape} must end in {inputs} "
                f"to fit a weight of shape (out, in) = {weight.shape}"
            )
        if bias is not None and bias.shape != (outputs,):
            raise GraphError(f"the bias must have shape {(outputs,)}, not {bias.shape}")
        return Spec((*x.shape[:-1], outputs), float_type(x, weight, bias))

    def define(self, ctx: Context, x: Operand, weight: Operand, bias: Operand | None) -> Value:
        return x @ weight.T if bias is None else x @ weight.T + bias

    def forward(self, ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = _folded(ctx, x)
        needs_x, needs_weight, _ = ctx.needs
        ctx.save(x if needs_weight else None, weight if needs_x else None, _is_transposed(weight))
        return ctx.reshape(_product(ctx, x, weight.swapped(), ctx.spec.dtype, bias), ctx.spec.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, transposed = ctx.saved
        needs_x, needs_weight, needs_bias = ctx.needs
        grad = _folded(ctx, grad)
        dbias = unbroadcast(ctx, grad, grad.shape[1:]) if needs_bias else None
        dtype = ctx.inputs[1].dtype
        dweight = _gradient(ctx, grad.swapped(), x, dtype, transposed) if needs_weight else None
        # dx comes last, so that x can be freed first and dx is in cache for the next node.
        shape, dtype = ctx.inputs[0]
        dx = ctx.reshape(_product(ctx, grad, weight, dtype), shape) if needs_x else None
        return dx, dweight, dbias


def _linear_samples(rng: np.random.Generator) -> Iterator[Sample]:
    for leading, inputs, outputs in [((7,), 5, 19), ((2, 3), 4, 1), ((), 5, 3), ((0,), 3, 2)]:
        x, weight = rng.normal(size=(*leading, inputs)), rng.normal(size=(outputs, inputs))
        yield Sample(x, weight, rng.normal(size=outputs))
    yield Sample(rng.normal(size=(2, 3, 5)), rng.normal(size=(4, 5)))
    yield Sample(rng.normal(size=(9, 2)), rng.normal(size=(8, 2)))  # dweight is made transposed
    yield Sample(rng.normal(size=(3, 0)), rng.normal(size=(2, 0)), rng.normal(size=2))


@register(
    _linear_samples,
    lambda torch, *operands: torch.nn.functional.linear(*operands),
    tolerance="accumulating",
)
def linear(x: Any, weight: Any, bias: Any = None) -> Value:
    """`x @ weight.T + bias`, for a weight of shape (out, in)."""
    return apply(Linear(), x, weight, bias, optional=(2,))
