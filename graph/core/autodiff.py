"""The ops that join gradient rules into a gradient: they add gradients up, and carry zeros."""

from __future__ import annotations

from typing import Any

from graph.core.context import Context
from graph.core.op import Op
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor


class Zeros(Tensor):
    """A gradient that is zero whatever the operands hold, such as that of `x @ w` for `x`, taken a
    second time. That shows only once a rule is expanded, so the rules that follow look for this
    type, and then do no arithmetic."""

    __slots__ = ()


class BuildsGradients(Op):
    """An op whose gradient rule runs as the graph is built, and not when its node meets its shapes.
    So the rule may use arrays, and its values are nodes of their own, which run only once."""

    def gradients(
        self, node: Value, upstream: list[Value | None], wanted: list[int]
    ) -> list[Value | None]:
        """The gradients of the wanted operands, from that of each output, or None."""
        raise NotImplementedError


class GradientFor(Op):
    """Its first operand as the gradient of its second: of that shape, and cast to that dtype. None
    stands for zeros. `what` is its name in an error."""

    name = "gradient"
    narrow = True

    def __init__(self, what: str) -> None:
        self.what = what

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, grad: Tensor | None, x: Tensor) -> Spec:
        if grad is not None and grad.shape != x.shape:
            raise GraphError(f"{self.what} has shape {grad.shape}, and must have {x.shape}")
        return x.spec

    def forward(self, ctx: Context, grad: Tensor | None, x: Tensor) -> Tensor:
        if grad is None or (isinstance(grad, Zeros) and grad.dtype != x.dtype):
            return ctx.full((), x.dtype, 0).broadcast(x.shape).retyped(Zeros)
        return grad if isinstance(grad, Zeros) else ctx.cast(grad, x.dtype).retyped(Tensor)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (grad,)

    def vjp(self, ctx: Context, grad: Any, *operands: Any) -> tuple[Any]:
        return (grad,)


class AddGradients(Op):
    """The sum of two gradients of one value."""

    name = "add_gradients"
    narrow = True

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return a.spec

    def forward(self, ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        if isinstance(a, Zeros) or isinstance(b, Zeros):
            return b if isinstance(a, Zeros) else a
        return ctx.map("add", ctx.output(), a, b)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad

    def vjp(self, ctx: Context, grad: Any, *operands: Any) -> tuple[Any, Any]:
        return grad, grad
