"""Traces an optimizer's `update` for one parameter into launches that write in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

import numpy as np

from graph import ops
from graph.compile.ir import is_kernel
from graph.compile.record.tracer import Tracer, planned
from graph.compile.update.in_place import InPlace
from graph.core.context import Context, Pass
from graph.core.expansion import Operand
from graph.core.leaves import Constant, as_value
from graph.core.op import Op, Output, Weak
from graph.core.saver import SavedTensors, Saver
from graph.core.schedule import reachable
from graph.core.value import Literal, Value
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT32, FLOAT64, is_narrow
from graph.engines.errors import GraphError, blame
from graph.engines.program import ROUNDINGS
from graph.engines.tensor import Shape, Tensor
from graph.ops.elementwise import Elementwise
from graph.optim.groups import Group, map_numbers
from graph.optim.state import MASTER


class Rule(NamedTuple):
    """How one parameter is updated."""

    update: Callable[..., Any]
    label: str
    group: Group
    decays: bool
    lazy: bool
    """Only the rows that were looked up change."""


def trace_update(
    rule: Rule, name: str, weights: Tensor, grad: np.dtype, state: dict[str, Tensor], engine: Engine
) -> InPlace:
    """Its inputs are a gradient of this dtype and, if it clips, the sum of the squares of all."""
    try:
        return _Tracing(rule, engine).run(name, weights, grad, {**state})
    except Exception as error:
        blame(error, f"{rule.label}.update of {name!r}")
        raise


def _weak(t: Tensor) -> Tensor:
    return t.retyped(Weak) if t.dtype == FLOAT64 else t


class _Number(Operand):
    """A number of an option. `if` and `range` may read it, and the trace then holds only while they
    would read the same."""

    def __init__(self, tensor: Tensor, group: Group, key: str, number: Any) -> None:
        super().__init__(tensor)
        self.name, self._group, self._key, self._number = f'hyper["{key}"]', group, key, number

    def __bool__(self) -> bool:
        self._group.assume(self._key, bool)
        return bool(self._number)

    def __index__(self) -> int:  # type: ignore[override]
        if not isinstance(self._number, Integral):
            self.__float__()
        self._group.assume(self._key, repr)
        return int(self._number)

    def __float__(self) -> NoReturn:
        raise TypeError(f"{self.name} is symbolic: compute with it through graph.ops and operators")


class _Hyper(Mapping[str, Any]):
    """It notes which options are read, so that no other option needs a new trace."""

    def __init__(self, group: Group, step: Value, read: Callable[[str], Any]) -> None:
        self._group, self._read, self._values = group, read, {"step": step}

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            self._values[key] = self._read(key)
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*(key for key in self._group if key != "params"), "step"])

    def __len__(self) -> int:
        return len(self._group)


class _Tracing:
    def __init__(self, rule: Rule, engine: Engine) -> None:
        self._rule, self._engine, self._tracer = rule, engine, Tracer(engine)
        self._ctx = Context(
            Op(), self._tracer, Saver(SavedTensors(engine.arena), rule.label), Pass()
        )
        self._results: dict[Value, Any] = {}
        self._scalars: set[Value] = set()  # the values that come of options and numbers alone
        self._widened: dict[Tensor, Tensor] = {}

    def run(
        self, name: str, weights: Tensor, grad_dtype: np.dtype, state: dict[str, Tensor]
    ) -> InPlace:
        ctx, rule, count = self._ctx, self._rule, state.pop("step")
        master = state.pop(MASTER) if is_narrow(weights.dtype) else weights
        inputs = [planned(weights.shape, grad_dtype)]
        grad = self._leaf(Operand(ctx.cast(inputs[0], master.dtype)), "grad")
        moves = self._evaluate([_looked_up(grad)])[0] if rule.lazy else None
        if rule.group["max_grad_norm"] is not None:
            inputs.append(planned((), FLOAT64))
            norm = ops.sqrt(self._leaf(Operand(_weak(inputs[1])), "squares", scalar=True))
            clipped = grad * ops.minimum(self._option("max_grad_norm") / (norm + 1e-6), 1.0)
            grad = self._leaf(Operand(*self._evaluate([clipped])), "grad")
        step = ctx.map("add", ctx.empty(*count.spec), count, 1)
        self._widened[step] = ctx.cast(step, FLOAT64)  # here, it joins the launch that counts
        hyper = _Hyper(rule.group, self._leaf(Operand(step), 'hyper["step"]', True), self._option)
        olds = {key: self._leaf(Operand(t), f'state["{key}"]') for key, t in state.items()}
        start = weights if master is weights else self._current(master, weights)
        returned = rule.update(self._leaf(Operand(start), name), grad, olds, hyper)

        names = ["the parameter", *(f"state {key!r}" for key in state)]
        news = self._evaluate(list(map(as_value, _unpacked(returned, list(state)), names)))
        targets = [master, *state.values()]
        writes = [(t, self._fitted(new, t, name)) for t, new, name in zip(targets, news, names)]
        if master is not weights:
            writes.append((weights, ctx.cast(writes[0][1], weights.dtype)))
        if moves is not None:
            writes = [(t, self._in_rows(moves, new, t, weights.shape)) for t, new in writes]
        return InPlace(ctx, self._tracer.instructions, inputs, [(count, step), *writes])

    def _in_rows(self, moves: Tensor, new: Tensor, old: Tensor, table: Shape) -> Tensor:
        """The new value in the rows that move, if it has the rows of the table."""
        if old.shape != table:
            return new
        return self._ctx.map("where", self._ctx.empty(*old.spec), moves, new, old)

    def _current(self, master: Tensor, weights: Tensor) -> Tensor:
        """The master where it still rounds to the weights, and the weights elsewhere."""
        ctx = self._ctx
        rounded = ctx.map(ROUNDINGS[weights.dtype.name], ctx.empty(*master.spec), master)
        is_current = ctx.map("equal", ctx.empty(*master.spec), rounded, weights)
        return ctx.map("where", ctx.empty(*master.spec), is_current, master, weights)

    def _leaf(self, operand: Operand, name: str, scalar: bool = False) -> Operand:
        operand.name, self._results[operand] = name, operand.tensor
        if scalar:
            self._scalars.add(operand)
        return operand

    def _option(self, key: str) -> Any:
        group, positions = self._rule.group, iter(range(2**31))
        group.assume(key)

        def as_operand(number: Any) -> Value:
            if key == "weight_decay" and not self._rule.decays:
                tensor, number = self._ctx.full((), FLOAT64, 0.0), 0
            else:
                vector = group.numbers(key, self._engine)
                tensor = self._ctx.reshape(vector.narrow(0, next(positions), 1), ())
            operand = _Number(_weak(tensor), group, key, number)
            return self._leaf(operand, operand.name, scalar=True)

        return map_numbers(as_operand, group[key])

    def _evaluate(self, values: list[Value]) -> list[Any]:
        for value in reachable(values):
            if value not in self._results:
                self._results[value] = self._applied(value) if value.op else self._given(value)
        return [self._results[value] for value in values]

    def _given(self, leaf: Value) -> Any:
        if isinstance(leaf, Literal):
            self._scalars.add(leaf)
            return leaf.number
        if isinstance(leaf, Constant):
            return leaf.on(self._engine)
        raise GraphError(
            f"it uses {leaf!r}, which is not one of this call's arguments. An update may use only "
            "those, numbers and arrays: keep anything else in its state"
        )

    def _applied(self, value: Value) -> Any:
        op, ctx, operands = value.op, self._ctx, [self._results[x] for x in value.inputs]
        assert op is not None
        if isinstance(op, Output):
            return operands[0][op.index]
        # Options act as Python's floats do: among themselves they are float64, which a bias
        # correction needs, and they never widen a float32 tensor.
        scalar = isinstance(op, Elementwise) and self._scalars.issuperset(value.inputs)
        start = len(self._tracer.instructions)
        try:
            if op.random:
                raise GraphError("an update cannot draw random numbers")
            if scalar and isinstance(op, Elementwise) and _in_floats(op, operands):
                operands = [self._float64(operand) for operand in operands]
            result = ctx.nested(op, (False,) * len(operands)).forward(operands)
            if not all(map(is_kernel, self._tracer.instructions[start:])):
                raise GraphError("an update is made of plain ops, with no custom node and no scan")
        except Exception as error:
            blame(error, value.name)
            raise
        if scalar or isinstance(result, int | float):
            self._scalars.add(value)
        return _weak(result) if scalar else result

    def _float64(self, x: Tensor | float) -> Tensor:
        if not isinstance(x, Tensor):
            return self._ctx.full((), FLOAT64, x)
        x = self._widened.get(x) or self._ctx.cast(x, FLOAT64)
        return x.retyped(Tensor)

    def _fitted(self, new: Tensor | float, old: Tensor, name: str) -> Tensor:
        shape, dtype = new.spec if isinstance(new, Tensor) else ((), np.dtype(type(new)))
        if shape != old.shape:
            raise GraphError(f"{name} has shape {old.shape}, but its new value has {shape}")
        if not np.can_cast(dtype, old.dtype, "same_kind"):
            raise GraphError(f"{name} is {old.dtype}, but its new value is {dtype}: use astype")
        ctx = self._ctx
        return ctx.cast(new, old.dtype) if isinstance(new, Tensor) else ctx.full((), old.dtype, new)


def _looked_up(grad: Operand) -> Value:
    """Whether each row has an element that is not -0.0."""
    reached = (grad != 0) | (1 / grad > 0)
    return ops.any(reached, tuple(range(1, grad.ndim)), keepdims=True)


def _in_floats(op: Elementwise, operands: list[Any]) -> bool:
    return op.working_type(operands, op.result_type(operands)) == FLOAT32


def _unpacked(returned: Any, keys: list[str]) -> list[Any]:
    """The new parameter, and then the new state in the order of the keys."""
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise GraphError(f"it must return a pair (new parameter, new state), not {returned!r}")
    p, state = returned
    if not isinstance(state, Mapping):
        raise GraphError(f"the new state must be a dict, not {state!r}")
    if state.keys() != set(keys):
        raise GraphError(f"it returns the keys {list(state)}, but init_state gives {keys}")
    return [p, *[state[key] for key in keys]]
