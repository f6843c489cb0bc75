"""Values whose shapes and dtypes are known, as a rule takes them."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch

from arena import Arena
from graph import ops
from graph.compile.record.tracer import Tracer, planned
from graph.core.context import Context, Pass
from graph.core.expansion import Operand, full
from graph.core.leaves import Constant, as_value
from graph.core.op import Output, Weak, result_type
from graph.core.parameter import Parameter
from graph.core.saver import SavedTensors, Saver
from graph.core.value import Literal, Value
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT64, INT64
from graph.engines.native import NativeEngine
from graph.engines.tensor import Spec, Tensor
from graph.torch.lower.pass_through import Identity
from graph.torch.tensors.arrays import values_of
from graph.torch.tensors.dtypes import held_as


class _KnownConstant(Operand):
    constant: torch.Tensor


def _input(like: Tensor, value: Value, kind: type[Tensor] = Tensor) -> Operand:
    """A graph knows its leaves by identity, so the operand for one is a node over it."""
    return _named(Operand(like.retyped(kind), Identity("input", kind), (value,)), "input")


def leaf_operand(leaf: Value, spec: Spec) -> Operand:
    return _input(planned(*spec), leaf)


def as_parameter(x: Operand) -> Value:
    """The parameter that it stands for, or else itself. A node in between would make a sparse
    gradient dense."""
    return x.inputs[0] if isinstance(x.op, Identity) and isinstance(x.inputs[0], Parameter) else x


def number_operand(value: Value) -> Operand:
    """A float64 with no axes that, like a Python float, never makes a result float64."""
    return _input(planned((), FLOAT64), value, Weak)


def constant_operand(t: torch.Tensor) -> Operand:
    """An axis along which the tensor is only broadcast takes no memory here either."""
    stored = t[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in t.stride())]
    value: Value = Constant(values_of(stored), "a constant")
    value = known(value if stored.shape == t.shape else ops.broadcast_to(value, tuple(t.shape)))
    operand = _KnownConstant(value.tensor, value.op, value.inputs)
    operand.constant = t
    return _named(operand, "constant")


def constant_of(x: Any) -> torch.Tensor | None:
    """What an operand holds, if that follows from the shapes alone."""
    return x.constant if isinstance(x, _KnownConstant) else None


def cast(x: Any, dtype: torch.dtype | np.dtype) -> Operand:
    """A value or a Python number in a dtype of PyTorch's or of ours."""
    held = held_as(dtype) if isinstance(dtype, torch.dtype) else dtype
    if isinstance(x, int | float):
        return known(ops.full((), x, held))
    x = known(x)
    if isinstance(x.tensor, Weak) and x.dtype == held:
        return _input(x.tensor, x)
    return x if x.dtype == held else known(x.astype(held))


def known(value: Any) -> Operand:
    """The value with its shape and dtype. From here on use this in its place, or the graph will
    compute both. It raises whatever the value's ops would raise on these shapes."""
    if isinstance(value, Operand):
        return value
    value = as_value(value)
    if isinstance(value, Literal):
        return _named(full((), result_type(value.number), value.number or 0), "constant")
    result = dry_run(value, {})
    if value.op is None:
        return leaf_operand(value, result.spec)
    operand = _named(Operand(result, value.op, value.inputs), value.name)
    operand.scope, operand.checkpoints = value.scope, value.checkpoints
    return operand


def _named(operand: Operand, name: str) -> Operand:
    operand.name = name
    return operand


def dry_run(value: Value, results: dict[int, Any]) -> Any:
    """Runs the ops between the value and the nearest operands, on tensors that have no memory."""
    pending = [value]
    while pending:
        it = pending[-1]
        inputs = () if isinstance(it, Operand) or hasattr(it, "dry_run") else it.inputs
        if missing := [x for x in inputs if id(x) not in results]:
            pending += missing
        elif id(pending.pop()) not in results:
            results[id(it)] = _run_one(it, [results[id(x)] for x in inputs])
    return results[id(value)]


def _run_one(value: Any, operands: list[Any]) -> Any:
    if isinstance(value, Operand):
        return value.tensor if isinstance(value.tensor, Tensor) else planned(*value.spec)
    if isinstance(value, Literal):
        return value.number
    if value.op is None:
        return planned(*value.state.tensor.spec)
    if isinstance(value.op, Output):
        return operands[0][value.op.index]
    if not hasattr(value, "dry_run"):  # a node of several outputs is asked for each
        engine, shared = _engine(), Pass()
        shared.key, shared.storage = planned((2,), INT64), engine
        saver = Saver(SavedTensors(engine.arena), value.name)
        ctx = Context(value.op, Tracer(engine), saver, shared)
        ctx.needs, saver.enabled = (False,) * len(operands), False
        value.dry_run = ctx.forward(operands)
    return value.dry_run


@cache
def _engine() -> Engine:
    return NativeEngine(Arena())
