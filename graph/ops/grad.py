"""Gradients as values, which a graph can output, use and differentiate again."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, overload

import numpy as np

from graph.core.autodiff import GradientFor
from graph.core.context import Context
from graph.core.definition import backpropagate
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.schedule import reachable
from graph.core.value import Literal, Size, Value
from graph.engines.dtypes import is_float
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.ops.common import broadcast_shapes, sum_to, unbroadcast

__all__ = ["grad"]


def _check_float(value: Tensor, what: str) -> None:
    if not is_float(value.dtype):
        raise GraphError(f"{what} is {value.dtype}, and only floats have gradients")


class _Seed(Op):
    """Its first operand, with the shape and dtype of the output whose gradient that is."""

    name = "grad"
    numbers, tensors = True, (1,)
    narrow = True

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, seed: Tensor | float, u: Tensor) -> Spec:
        _check_float(u, "u")
        if isinstance(seed, Tensor) and broadcast_shapes(seed.shape, u.shape) != u.shape:
            raise GraphError(f"the seed has shape {seed.shape}, but u has {u.shape}")
        return u.spec

    def forward(self, ctx: Context, seed: Tensor | float, u: Tensor) -> Tensor:
        seed = ctx.cast(seed, u.dtype) if isinstance(seed, Tensor) else ctx.full((), u.dtype, seed)
        return seed.broadcast(u.shape).retyped(Tensor)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, None]:
        return unbroadcast(ctx, grad, ctx.inputs[0].shape) if ctx.needs[0] else None, None

    def vjp(self, ctx: Context, grad: Operand, seed: Operand, u: Operand) -> tuple[Value, None]:
        return sum_to(grad, grad.shape, seed.shape), None


class _Result(GradientFor):
    """A gradient as its user gets it: an ordinary tensor, even if it is all zeros. Its third
    operand is the seed, which keeps `u` in the graph, and checked, even if no gradient comes."""

    name = "grad"

    def infer(self, *operands: Any) -> Spec:
        _check_float(operands[1], self.what)
        return super().infer(*operands[:2])

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        return super().forward(ctx, *operands[:2]).retyped(Tensor)


def _check_tensor(value: Any, what: str) -> None:
    if isinstance(value, Value) and not isinstance(value, Literal | Size):
        return
    given = repr(value) if isinstance(value, Value) else type(value).__name__
    raise GraphError(
        f"grad: {what} must be an input, a parameter or the result of an op, not {given}"
    )


@overload
def grad(u: Value, x: Value, seed: Any = 1.0) -> Value: ...  # type: ignore[overload-overlap]
@overload
def grad(u: Value, x: Iterable[Value], seed: Any = 1.0) -> list[Value]: ...
def grad(u: Value, x: Value | Iterable[Value], seed: Any = 1.0) -> Value | list[Value]:
    """The gradient of `sum(u)` for `x`, as a value that can be differentiated again. A list of
    values gives a list.

    `x` is an input, a parameter, or a value that `u` was computed from. `requires_grad` plays no
    part. `seed` is the gradient of `u`, which broadcasts to it. Dropout keeps the masks of `u`.
    An input or a parameter that `u` does not use gets zeros.

    The gradient keeps the values inside a `checkpoint` alive, so to save memory put this call
    inside the checkpoint too.
    """
    several = isinstance(x, Iterable) and not isinstance(x, Value | np.ndarray)
    wanted: list[Any] = list(x) if several else [x]  # type: ignore[arg-type]
    _check_tensor(u, "u")
    used = set(map(id, reachable([u])))
    for value in wanted:
        _check_tensor(value, "x")
        # Zeros would be right, but this is nearly always a slice or a copy of what was meant.
        if value.op is not None and id(value) not in used:
            raise GraphError(
                f"grad: {u.name} was not computed from this {value.name}: pass the very value "
                "that it was computed from, and then index or reshape the gradient"
            )
    seed = apply(_Seed(), seed, u)
    found = backpropagate([u], [seed], wanted)
    grads = [apply(_Result(it.name), g, it, seed, optional=(0,)) for g, it in zip(found, wanted)]
    return grads if several else grads[0]
