"""The table from ATen's ops to ours.

A rule is a function from a call's arguments to the values of its results:

    @rule(aten.softmax.int, aten._softmax)
    def softmax(x: Operand, dim: int, result: Var) -> Value: ...

The op's first argument comes first, and the others by their names in the schema, with `from_` for
`from`. Each tensor is an `Operand`, with a known shape and dtype. An argument that the rule does
not name must have its default, or the rule is not used, so none is ever dropped. A rule may also
ask for:

    result      the `Var` that PyTorch expects, which honours `dtype`
    results     all of them; the rule may return None for one that nothing reads
    lowering    the `Lowering` at work

It raises `Unsupported` for what it cannot honour. Its results are checked against PyTorch's shapes,
cast to its dtypes, and cut off from the gradient where autograd does not track them.
It gets bfloat16 operands as they are, and again as float32 if it would round more than once.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    scalars: tuple[str, ...]


RULES: dict[Any, Rule] = {}


def rule(*ops: Any, scalars: tuple[str, ...] = ()) -> Callable[[_Function], _Function]:
    """Each op is an overload, all the overloads of a name, or a `Builtin`.

    A Python float that is an input of the function arrives as an `Operand` with no axes, if the
    schema takes a tensor there or `scalars` names the argument. Anywhere else it arrives as a
    float, and each value of it needs a plan of its own.
    """

    def register(function: _Function) -> _Function:
        for op in ops:
            assert op not in RULES, f"{op} has two rules"
            RULES[op] = Rule(function, (*inspect.signature(function).parameters,), scalars)
        return function

    return register
