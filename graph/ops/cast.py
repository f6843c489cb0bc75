"""Changes of dtype."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import Op, float_type
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import is_float, is_narrow
from graph.engines.tensor import Spec, Tensor
from graph.ops.arguments import check_dtype
from graph.ops.samples import booleans, fractions, integers

__all__ = ["astype"]


class AsType(Op):
    name = "astype"
    narrow = True

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.differentiable = is_float(dtype)

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, self.dtype)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        # A `Weak` constant is copied to its own dtype too, since the result must be a plain tensor.
        if type(x) is Tensor and x.dtype == self.dtype:
            return x
        return ctx.copy(ctx.output(), x)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (grad,)  # the walker casts every gradient to its operand's dtype

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        return (grad,)


class _RoundOnce(Op):
    numbers = narrow = True

    def __init__(self, name: str) -> None:
        self.name = name

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, y: Tensor, *operands: Any) -> Spec:
        dtype = float_type(*operands)
        return Spec(y.shape, dtype if is_narrow(dtype) else y.dtype)

    def forward(self, ctx: Context, y: Tensor, *operands: Any) -> Tensor:
        return ctx.cast(y, ctx.spec.dtype)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (grad,)

    def vjp(self, ctx: Context, grad: Operand, *operands: Any) -> tuple[Value]:
        return (grad,)


def round_once(name: str, y: Value, *operands: Any) -> Value:
    """The last node of an op that is made of several, which work in float32. It rounds `y` to
    bfloat16 if that is the dtype to which the op's `operands` promote."""
    return apply(_RoundOnce(name), y, *[x for x in operands if x is not None])


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    for dtype in ("float64", "int64", "bool"):
        yield Sample(fractions(0.2, 0.8)(rng, (3, 7)), dtype)
    yield Sample(integers(-9, 9)(rng, (19,)), "float32")
    yield Sample(booleans(rng, (19,)), "float64")
    yield Sample(rng.normal(size=(0, 3)), "float64")


@register(
    _samples,
    lambda torch, x, dtype: x.to(getattr(torch, dtype)),
    differs="As an integer NaN is zero, and whatever is out of range is the nearest int64.",
)
def astype(x: Any, dtype: Any) -> Value:
    """`x` in another dtype. A float becomes an integer by dropping its fraction."""
    return apply(AsType(check_dtype(dtype, "astype")), x)
