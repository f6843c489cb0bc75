"""Ops that compute nothing, and give their first operand as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graph.core.context import Context
from graph.core.op import Op
from graph.engines.tensor import Spec, Tensor


class PassThrough(Op):
    """A graph runs only what its outputs need, so this makes further operands a part of it. They
    get no gradient. `effect` is given them in forward."""

    narrow = True

    def __init__(self, name: str, effect: Callable[..., None] | None = None) -> None:
        self.name, self._effect = name, effect

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, x: Tensor, *others: Tensor) -> Spec:
        return x.spec

    def forward(self, ctx: Context, x: Tensor, *others: Tensor) -> Tensor:
        if self._effect is not None:
            self._effect(ctx, *others)
        return x

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (grad,)

    def vjp(self, ctx: Context, grad: Any, *operands: Any) -> tuple[Any]:
        return (grad,)


class Identity(PassThrough):
    """A node of its own for one operand. `kind` is `Weak` for one that is to act as a number."""

    def __init__(self, name: str, kind: type[Tensor] = Tensor) -> None:
        super().__init__(name)
        self._kind = kind

    def forward(self, ctx: Context, x: Tensor, *others: Tensor) -> Tensor:
        return x.retyped(self._kind)
