"""Copies of a graph that finite differences can work on, with no effect on the original."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.leaves import Input, as_value
from graph.core.op import Op
from graph.core.parameter import Parameter
from graph.core.schedule import reachable
from graph.core.value import Value
from graph.engines.tensor import FLOAT32, FLOAT64, Spec, Tensor
from graph.executor import Graph
from graph.ops.casts import AsType
from graph.ops.views import StopGradient


def _copied(outputs: Sequence[Value], change: Callable[[Value, Value], Value]) -> list[Value]:
    """Each value becomes `change(original, copy)`. A copy keeps its place in the order."""
    made: dict[int, Value] = {}
    for value in sorted(reachable(outputs), key=lambda value: value.op is not None):
        twin = value
        if value.op is not None:
            twin = copy.copy(value)
            twin.inputs = tuple(made[id(operand)] for operand in value.inputs)
        made[id(value)] = change(value, twin)
    return [made[id(value)] for value in outputs]


def in_float64(g: Graph, inputs: dict[str, np.ndarray]) -> list[Value]:
    """The outputs over float64 copies of the parameters. Every float input asks for a gradient."""

    def widen(_: Value, value: Value) -> Value:
        if isinstance(value, Parameter):
            return Parameter(value.state.read().astype(FLOAT64), value.name, value.requires_grad)
        if isinstance(value, Input):
            dtype = inputs[value.name].dtype
            return Input(value.name, dtype, dtype == FLOAT64)
        if isinstance(value.op, AsType) and value.op.dtype == FLOAT32:
            value.op = AsType(FLOAT64)
        return value

    return _copied(g.outputs, widen)


class _Held(Op):
    """Its second operand. The first stays in the graph, so that no dropout mask changes."""

    name = "stop_gradient"
    differentiable = False

    def infer(self, x: Tensor, held: Tensor) -> Spec:
        return held.spec

    def forward(self, ctx: Context, x: Tensor, held: Tensor) -> Tensor:
        return held


def with_stops_held(
    outputs: Sequence[Value], evaluate: Callable[[Sequence[Value]], Sequence[Any]]
) -> list[Value]:
    """Every `stop_gradient` keeps the value that `evaluate` gives it now. The derivative of that
    function is what backward is meant to give."""
    stops = [value for value in reachable(outputs) if isinstance(value.op, StopGradient)]
    if not stops:
        return list(outputs)
    held = dict(zip(map(id, stops), evaluate([*stops, *outputs])))

    def hold(original: Value, value: Value) -> Value:
        if id(original) in held:
            value.op, value.inputs = _Held(), (*value.inputs, as_value(held[id(original)]))
        return value

    return _copied(outputs, hold)
