"""Runs values inside one node: the expansion of an op's definition, or of its gradient rule."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.op import Op, Output
from graph.core.schedule import reachable
from graph.core.value import Literal, Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor


class Operand(Value):
    """A value whose shape and dtype are known, as a definition and a gradient rule receive it.

    A leaf stands for a `tensor` that the node was given. Any other is the result of `op`.
    """

    def __init__(
        self, tensor: Tensor | Spec, op: Op | None = None, inputs: tuple[Value, ...] = ()
    ) -> None:
        super().__init__(op, inputs, "operand")
        self.tensor = tensor
        self.spec, self.dtype = Spec(tensor.shape, tensor.dtype), tensor.dtype
        self.ndim, self.size = len(tensor.shape), prod(tensor.shape)

    @property
    def shape(self) -> Shape:
        return self.spec.shape


class _Full(Op):
    name = "full"
    differentiable = False

    def __init__(self, spec: Spec, number: float) -> None:
        self.spec, self.number = spec, number

    def infer(self) -> Spec:
        return self.spec

    def forward(self, ctx: Context) -> Tensor:
        return ctx.full((), self.spec.dtype, self.number).broadcast(self.spec.shape)


def full(shape: Shape, dtype: np.dtype, number: float) -> Operand:
    """One number in every element. It takes the memory of one."""
    spec = Spec(shape, dtype)
    return Operand(spec, op=_Full(spec, number))


def cast(operand: Operand | float, dtype: np.dtype) -> Operand:
    """An operand or a Python number, as an operand of this dtype."""
    if not isinstance(operand, Operand):
        return full((), dtype, operand)
    value = operand.astype(dtype)
    return Operand(Spec(operand.shape, dtype), value.op, value.inputs)


def evaluate(ctx: Context, values: Sequence[Value]) -> list[Any]:
    """Runs the ops behind the values as part of `ctx`'s node. They save nothing, and each
    intermediate is freed after its last use."""
    order = reachable(values)
    last_reader = {id(operand): value for value in order for operand in value.inputs}
    for value in values:
        last_reader.pop(id(value), None)
    results: dict[int, Any] = {}
    for value in order:
        results[id(value)] = _run(ctx, value, [results[id(operand)] for operand in value.inputs])
        for operand in value.inputs:
            if last_reader.get(id(operand)) is value:
                results.pop(id(operand), None)
    return [results[id(value)] for value in values]


def _run(ctx: Context, value: Value, operands: list[Any]) -> Any:
    if isinstance(value.op, Output):
        return operands[0][value.op.index]
    if value.op is not None:
        return ctx.nested(value.op, (False,) * len(operands)).forward(operands)
    if isinstance(value, Operand):
        return value.tensor
    if isinstance(value, Literal):
        return value.number
    raise GraphError(
        f"a definition may use only its operands and Python numbers, not {value!r}: "
        "make index tables with arange"
    )
