"""Inputs and constants, and the one way to apply an op to whatever a user passes."""

from __future__ import annotations

from typing import Any

import numpy as np

from graph.core.fixed import fixed
from graph.core.op import Op, Output, Weak
from graph.core.state import State
from graph.core.value import Literal, Value
from graph.engines.arrays import as_array, has_own_dtype, held_as
from graph.engines.base import Engine
from graph.engines.dtypes import is_float, kind_of
from graph.engines.errors import GraphError
from graph.engines.tensor import Tensor


@fixed("dtype", "declare another input")
class Input(Value):
    def __init__(self, name: str, dtype: Any = None, requires_grad: bool = False) -> None:
        super().__init__(None, (), name)
        self.dtype = None if dtype is None else held_as(dtype, f"input {name!r}")
        self.requires_grad = bool(requires_grad)
        self.check_requires_grad()

    def check_requires_grad(self) -> None:
        if self.requires_grad and self.dtype is not None and not is_float(self.dtype):
            raise GraphError(f"input {self.name!r} is {self.dtype}, and only floats have gradients")


class Placeholder(Input):
    """Stands for the carry, one slice of `xs` or an outer value, inside a scan's body."""


class Constant(Value):
    """A copy of an array that was used as an operand."""

    def __init__(self, given: Any, what: str) -> None:
        super().__init__(None, (), "constant")
        array = as_array(given, what)
        self.state = State.of(array, held_as(array.dtype))
        self._weak = array.dtype.kind == "f" and not has_own_dtype(given)

    def check_for(self, engine: Engine) -> None:
        if not self._weak:  # Python's floats take the dtype of what they meet
            engine.check_dtype(self.state.tensor.dtype, "an array that is used as a constant")

    def on(self, engine: Engine) -> Tensor:
        t = self.state.on(engine)
        return t.retyped(Weak) if self._weak else t


def unboxed(given: Any) -> Any:
    """Converts a NumPy scalar to a Python number, and leaves anything else as it is."""
    if isinstance(given, np.generic) and kind_of(given.dtype) == "f":
        return float(given)  # type: ignore[arg-type]
    return given.item() if isinstance(given, np.bool_ | np.integer) else given


def as_value(given: Any, op_name: str = "graph") -> Value:
    if isinstance(given, Value):
        return given
    if given is None:
        raise GraphError(f"{op_name}: an operand is None")
    given = unboxed(given)
    if isinstance(given, int) and not -(2**63) <= given < 2**63:
        raise GraphError(f"{op_name}: the constant {given} does not fit int64")
    if isinstance(given, int | float):
        return Literal(given)
    return Constant(given, f"{op_name}: an operand")


def apply(op: Op, *operands: Any, optional: tuple[int, ...] = ()) -> Value:
    """The value of `op` on values, arrays and numbers. Operands listed as optional may be None."""
    for position, operand in enumerate(operands):
        if operand is None and position not in optional:
            raise GraphError(f"{op.name}: operand {position} is None")
    values = [Literal(None) if it is None else as_value(it, op.name) for it in operands]
    return Value(op, tuple(values), op.name)


def outputs_of(node: Value) -> tuple[Value, ...]:
    """The value of each output, from what `apply` gives for an op that may have several."""
    assert node.op is not None
    if node.op.outputs == 1:
        return (node,)
    return tuple(Value(Output(i), (node,), f"{node.name}[{i}]") for i in range(node.op.outputs))
