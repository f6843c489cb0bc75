"""Copies of a graph that finite differences can work on, with no effect on the original."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import ByDefinition, Composite
from graph.core.leaves import Input, as_value
from graph.core.op import Op
from graph.core.parameter import Buffer, Parameter
from graph.core.schedule import reachable
from graph.core.value import Value
from graph.engines.dtypes import FLOAT64, is_float
from graph.engines.tensor import Spec, Tensor
from graph.executor import Graph
from graph.ops.cast import AsType
from graph.ops.view import StopGradient


def _copied(outputs: Sequence[Value], change: Callable[[Value, Value], Value]) -> list[Value]:
    """Each value becomes `change(original, copy)`. A copy keeps its place in the order."""
    made: dict[int, Value] = {}
    for value in sorted(reachable(outputs), key=lambda value: value.op is not None):
        clone = value
        if value.op is not None:
            clone = copy.copy(value)
            clone.inputs = tuple(made[id(operand)] for operand in value.inputs)
        made[id(value)] = change(value, clone)
    return [made[id(value)] for value in outputs]


def in_dtype(g: Graph, inputs: dict[str, np.ndarray], dtype: np.dtype) -> list[Value]:
    """The outputs over copies of the parameters in a float dtype. Every float input asks for a
    gradient. In float64, no cast rounds."""

    def convert(_: Value, value: Value) -> Value:
        if isinstance(value, Parameter):
            if not is_float(value.dtype):
                return Buffer(value.state.read(), value.name)
            return Parameter(value.state.read().astype(dtype), value.name, value.requires_grad)
        if isinstance(value, Input):
            given = inputs[value.name].dtype
            return Input(value.name, given, given == dtype)
        if isinstance(value.op, AsType) and is_float(value.op.dtype) and dtype == FLOAT64:
            value.op = AsType(FLOAT64)
        return value

    return _copied(g.outputs, convert)


def by_definitions(outputs: Sequence[Value]) -> list[Value] | None:
    """The outputs with each fast path replaced by its op's definition. None if there is none."""

    def has_fast_path(op: Op | None) -> bool:
        return isinstance(op, Composite) and type(op).forward is not Composite.forward

    def define(_: Value, value: Value) -> Value:
        if has_fast_path(value.op):
            op: Any = copy.copy(value.op)
            op.implementation, value.op = lambda ctx: ByDefinition(op), op
        return value

    found = any(has_fast_path(value.op) for value in reachable(outputs))
    return _copied(outputs, define) if found else None


class _Frozen(Op):
    """Returns its second operand, a constant. The first keeps its nodes in the graph, because
    removing them would change the dropout masks of the others."""

    name = "stop_gradient"
    differentiable = False

    def infer(self, x: Tensor, frozen: Tensor) -> Spec:
        return frozen.spec

    def forward(self, ctx: Context, x: Tensor, frozen: Tensor) -> Tensor:
        return frozen


def with_stop_gradients_frozen(
    outputs: Sequence[Value], evaluate: Callable[[Sequence[Value]], Sequence[Any]]
) -> list[Value]:
    """Replaces each `stop_gradient` by the constant that `evaluate` gives for it now. Finite
    differences would otherwise see through it, and disagree with backward."""
    stops = [value for value in reachable(outputs) if isinstance(value.op, StopGradient)]
    if not stops:
        return list(outputs)
    frozen = dict(zip(map(id, stops), evaluate([*stops, *outputs])))

    def freeze(original: Value, value: Value) -> Value:
        if id(original) in frozen:
            value.op, value.inputs = _Frozen(), (*value.inputs, as_value(frozen[id(original)]))
        return value

    return _copied(outputs, freeze)
