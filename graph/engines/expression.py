"""Builds a `map` launch from a Python expression, so that no one has to number registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graph.engines.launch import Launch
from graph.engines.program import Program
from graph.engines.tensor import Tensor


def formula(name: str, *args: Expression | float) -> Expression:
    return Expression(name, args)


def _operator(name: str, reflected: bool = False) -> Callable[[Expression, Any], Expression]:
    return lambda a, b: formula(name, b, a) if reflected else formula(name, a, b)


@dataclass(eq=False)
class Expression:
    """A formula on other expressions and numbers. An input has no formula."""

    name: str = ""
    args: tuple[Expression | float, ...] = ()

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)


def map_launch(
    function: Callable[..., Any], dtype: np.dtype, outs: Sequence[Tensor], ins: Sequence[Tensor]
) -> Launch:
    """`outs = function(*ins)`, computed in `dtype`. The function gives one result or a tuple."""
    inputs = [Expression() for _ in ins]
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    constants: list[float] = []
    steps: list[Expression] = []

    def visit(item: Expression | float) -> None:
        if not isinstance(item, Expression):
            constants.extend([] if item in constants else [item])
        elif item.name and item not in steps:
            for arg in item.args:
                visit(arg)
            steps.append(item)

    for result in results:
        visit(result)
    register = [*inputs, *constants, *steps].index
    numbered = tuple((step.name, tuple(map(register, step.args))) for step in steps)
    program = Program(dtype, len(ins), tuple(constants), numbered, tuple(map(register, results)))
    return Launch("map", tuple(outs), tuple(ins), (program,))
