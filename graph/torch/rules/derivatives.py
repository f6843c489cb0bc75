"""Elementwise functions whose derivatives are written out, and are not those of their parts.

Our own `clip` and `maximum` pass on a NaN that reaches a branch which was not taken. PyTorch's drop
it, and programs rely on that, as in the square root of a clamped distance under a mask.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import result_type
from graph.core.value import Value
from graph.engines.tensor import Spec, Tensor
from graph.ops.common import broadcast_shapes, sum_to
from graph.ops.elementwise import Elementwise

Function = Callable[..., Any]


def gate(formula: str, *operands: str) -> Function:
    """A formula of a gradient and these operands. It is linear, so it is its own derivative."""

    def function(*values: Any) -> Value:
        return apply(op, *values)

    derivative = f"{formula}(g, {', '.join(operands)})", function
    op = Elementwise(formula, grad=derivative, **dict.fromkeys(operands))
    return function


class WithDerivatives(Composite):
    """`function` takes operands that are already promoted, and keeps their dtype. Each partial
    takes the gradient and then the operands. An operand that has none gets no gradient."""

    numbers = True

    def __init__(self, name: str, function: Function, *partials: Function) -> None:
        self.name, self._function, self._partials = name, function, partials

    def __call__(self, *operands: Any) -> Value:
        return apply(self, *operands)

    def has_gradient(self, position: int) -> bool:
        return position < len(self._partials)

    def infer(self, *operands: Any) -> Spec:
        shape = broadcast_shapes(*[it.shape for it in operands if isinstance(it, Tensor)])
        return Spec(shape, result_type(*operands))

    def define(self, ctx: Context, *operands: Any) -> Value:
        return self._function(*operands)

    def vjp(self, ctx: Context, grad: Operand, *operands: Any) -> list[Value | None]:
        grads: list[Value | None] = [None] * len(operands)
        for position, (partial, x) in enumerate(zip(self._partials, operands)):
            if ctx.needs[position]:
                grads[position] = sum_to(partial(grad, *operands), grad.shape, x.shape)
        return grads
