"""Gradients as values, which a graph can output, use and differentiate again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph.core.context import Context
from graph.core.definition import Composite, backpropagate
from graph.core.expansion import Operand, cast
from graph.core.leaves import apply
from graph.core.registry import REGISTRY
from graph.core.value import Literal, Size, Value
from graph.engines.dtypes import is_float
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor


class _GradientOf(Composite):
    """Its first operand, with the shape and dtype of the value whose gradient that is."""

    name = "grad"
    numbers, tensors = True, (1,)

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, grad: Tensor | float, value: Tensor) -> Spec:
        if not is_float(value.dtype):
            raise GraphError(f"a value is {value.dtype}, and only floats have gradients")
        if isinstance(grad, Tensor) and grad.shape not in ((), value.shape):
            raise GraphError(f"the seed has shape {grad.shape}, but the output has {value.shape}")
        return value.spec

    def define(self, ctx: Context, grad: Operand | float, value: Operand) -> Value:
        return REGISTRY["broadcast_to"].function(cast(grad, value.dtype), value.shape)


def gradients(output: Value, inputs: Sequence[Value], seed: Any = 1.0) -> list[Value]:
    """The gradient of `sum(output * seed)` for each input, which may be any float value. It is zero
    for an input that the output does not depend on. Dropout keeps the masks of `output`."""
    for value in (output, *inputs):
        if not isinstance(value, Value) or isinstance(value, Literal | Size):
            raise GraphError(f"grad: only the tensors of a graph have gradients, not {value!r}")
    found = backpropagate([output], [apply(_GradientOf(), seed, output)], inputs)
    return [apply(_GradientOf(), 0.0 if g is None else g, x) for g, x in zip(found, inputs)]
