"""A few first rules. Whoever writes the family of one moves it there."""

from __future__ import annotations

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.program import Var
from graph.torch.table import RULES, aten, rule


def linear(x: Operand, weight: Operand, bias: Operand | None) -> Value:
    return ops.linear(x, weight, bias)


def relu(x: Operand) -> Value:
    return ops.relu(x)


def mul(x: Operand, other: Operand) -> Value:
    return x * other


def mean(x: Operand) -> Value:
    return x.mean()


def reshape(x: Operand, shape: list[int], result: Var) -> Value:
    return x.reshape(result.shape)


for _function in (linear, relu, mul, mean, reshape):
    if (_op := getattr(aten, _function.__name__)) not in RULES:
        rule(_op)(_function)
