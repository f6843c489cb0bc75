"""Ops that check a recurrent layer's input, state and lengths, once their shapes are known."""

from __future__ import annotations

from typing import Any

from graph import ops
from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.op import Op, float_type
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.view import Transpose


class TimeFirst(Transpose):
    """The input as (time, batch, features), or as (time, features) if it has no batch."""

    name = "input"

    def __init__(self, features: int, batch_first: bool) -> None:
        self.features, self.batch_first = features, batch_first

    def infer(self, x: Tensor) -> Spec:
        if x.ndim not in (2, 3) or x.shape[-1] != self.features:
            axes = "batch, time" if self.batch_first else "time, batch"
            raise GraphError(
                f"it must have shape ({axes}, {self.features}) or (time, {self.features}), "
                f"not {x.shape}"
            )
        return super().infer(x)

    def order(self, shape: Shape) -> list[int]:
        return [1, 0, 2] if self.batch_first and len(shape) == 3 else [*range(len(shape))]


class InitialState(Op):
    """One part of the state, for all layers and directions: the given one, or else zeros."""

    def __init__(self, name: str, count: int, width: int) -> None:
        self.name, self.count, self.width = name, count, width

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, given: Tensor | None, x: Tensor) -> Spec:
        shape = (self.count, *x.shape[1:-1], self.width)
        if given is not None and given.shape != shape:
            raise GraphError(f"it must have shape {shape} for this input, not {given.shape}")
        return Spec(shape, float_type(x) if given is None else given.dtype)

    def forward(self, ctx: Context, given: Tensor | None, x: Tensor) -> Tensor:
        return ctx.full((), ctx.spec.dtype, 0).broadcast(ctx.spec.shape) if given is None else given

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (grad,)

    def vjp(self, ctx: Context, grad: Any, *operands: Any) -> tuple[Any]:
        return (grad,)


class LengthMask(Composite):
    """True before the end of each sequence. It has the input's shape, with one feature."""

    name = "lengths"
    differentiable = False

    def infer(self, lengths: Tensor, x: Tensor) -> Spec:
        if lengths.spec != (x.shape[1:-1], INT64):
            raise GraphError(
                f"they must be integers of shape {x.shape[1:-1]}, one for each sequence, "
                f"not {lengths.dtype} of shape {lengths.shape}"
            )
        return Spec((*x.shape[:-1], 1), BOOL)

    def define(self, ctx: Context, lengths: Operand, x: Operand) -> Value:
        # A lookup checks that each length is from 0 to the length of the input.
        ends = ops.embedding(lengths, ops.arange(x.shape[0] + 1).astype("float64")[:, None])
        return ops.arange(x.shape[0]).reshape(x.shape[0], *[1] * (x.ndim - 1)) < ends
