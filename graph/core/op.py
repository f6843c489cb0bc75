"""What a built-in op implements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.gradients import SparseGradient
from graph.core.scope import Scope
from graph.engines.dtypes import BOOL, FLOAT32, INT64, is_float, promote
from graph.engines.tensor import Spec, Tensor

Gradients = Sequence[Tensor | SparseGradient | None]


class Op:
    """An op's rules. An instance holds only its attributes: a run's state is in the Context.

    Operands are Tensors, None where the caller left one out, and Python numbers if `numbers` is
    set. A rule raises GraphError with the cause, and the walker adds the node's name.
    """

    name: str
    floats: tuple[int, ...] = ()
    """Operands that are cast to their common float dtype before any rule sees them."""
    numbers = False
    """Python numbers, symbolic sizes among them, arrive as they are and not as 0-d tensors."""
    tensors: tuple[int, ...] = ()
    """With `numbers` set, the operands where a number still becomes a 0-d tensor."""
    outputs = 1
    """With more than one, `infer` gives a list of specs and `forward` a tuple of tensors, and
    `backward` gets a tuple of gradients, with None for an output that no gradient reached."""
    differentiable = True
    wants_gradient = False
    """In a pass that has a backward, a gradient flows to its result, as to a trainable leaf."""
    random = False
    """It uses `ctx.key` and `ctx.stream`."""
    draws = False
    """With `random`: it has a key in evaluation too."""
    loops = False
    """It saves less in a lean pass."""
    scopes: frozenset[Scope] = frozenset()
    """For an op with nodes inside it, the scopes of the modules that made them."""

    @property
    def random_source(self) -> Op:
        """Random ops with the same source draw the same numbers, as a gradient and its op must."""
        return self

    def casts(self, operands: Sequence[Any]) -> dict[int, np.dtype]:
        """By position, the dtype of each operand that must be cast or made a tensor."""
        floats = [i for i in self.floats if i < len(operands) and operands[i] is not None]
        dtype = float_type(*[operands[i] for i in floats])
        casts = {i: dtype for i in floats if getattr(operands[i], "dtype", BOOL) != dtype}
        for i in self.tensors if self.numbers else range(len(operands)):
            if isinstance(operands[i], int | float):
                casts.setdefault(i, result_type(operands[i]))
        return casts

    def implementation(self, ctx: Context) -> Op:
        """The op whose `forward` and `backward` run for the specs that `infer` has just given."""
        return self

    def infer(self, *operands: Any) -> Spec | list[Spec] | None:
        """Checks the operands' shapes and dtypes, and gives the result's, which becomes `ctx.spec`.
        It runs again only when they change."""
        raise NotImplementedError

    def forward(self, ctx: Context, *operands: Any) -> Any:
        """Returns a new tensor or a view, and never writes to an operand."""
        raise NotImplementedError

    def backward(self, ctx: Context, grad: Any) -> Gradients:
        """One gradient for each operand, in its shape, wherever `ctx.needs` is true.
        `grad` may have any strides and is shared, so it is never written to."""
        raise NotImplementedError

    def vjp(self, ctx: Context, grad: Any, *operands: Any) -> Sequence[Any]:
        """The gradient rule: `backward` again, written in values so that it can be differentiated.
        Each tensor arrives as an `Operand`. It gives a value, or None for zero, for each operand
        that `ctx.needs`. Only the values that are used will run."""
        raise NotImplementedError

    def has_gradient(self, position: int) -> bool:
        """False for an operand that never gets one, such as the condition of `where`."""
        return True


class Output(Op):
    """Marks a value as one output of its operand, a node of several. It is no node itself."""

    name = "output"

    def __init__(self, index: int) -> None:
        self.index = index


class Weak(Tensor):
    """A constant that was a list of Python floats: like a Python float, it never makes a result
    float64."""

    __slots__ = ()


def result_type(*operands: Any) -> np.dtype:
    """The widest float tensor's dtype. With none: float32 if a Python float takes part, else int64,
    else bool."""
    found = BOOL
    for operand in operands:
        if isinstance(operand, Weak | float):
            dtype = FLOAT32
        elif isinstance(operand, Tensor | Spec):
            dtype = operand.dtype
        else:
            dtype = INT64 if type(operand) is int else BOOL
        found = promote(found, dtype)
    return found


def float_type(*operands: Any) -> np.dtype:
    """`result_type` for an op that computes in floats."""
    dtype = result_type(*operands)
    return dtype if is_float(dtype) else FLOAT32
