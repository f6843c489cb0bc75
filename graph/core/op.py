"""What a built-in op implements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.gradients import SparseGradient
from graph.core.scope import Scope
from graph.engines.dtypes import BOOL, FLOAT32, INT64, is_float, is_narrow, promote, widened
from graph.engines.tensor import Spec, Tensor

Gradients = Sequence[Tensor | SparseGradient | None]


class Op:
    """An op's rules. An instance holds only its attributes: a run's state is in the Context.

    Operands are Tensors, None where the caller left one out, and Python numbers if `numbers` is
    set. A rule raises GraphError with the cause, and the walker adds the node's name.
    """

    name: str
    floats: tuple[int, ...] = ()
    """Operands that are cast to their common float dtype before any rule sees them. A narrow one
    stays as it is where that dtype is the one that it computes in."""
    narrow = False
    """Its rules take bfloat16 tensors, alone or among float32 ones. Any other op sees only widened
    copies, and its results are rounded for it: see `graph/core/widening.py`."""
    widens_in_vjp = True
    """Its gradient rule gets widened operands, so that a rule of many ops rounds only once."""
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
    """It is a loop, which saves less and recomputes more when `ctx.mode.lean` is set."""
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
        casts = {i: dtype for i in floats if not _serves_as(operands[i], dtype)}
        for i in self.tensors if self.numbers else range(len(operands)):
            if isinstance(operands[i], int | float):
                stays_narrow = type(operands[i]) is float and is_narrow(result_type(*operands))
                casts.setdefault(i, result_type(*operands if stays_narrow else [operands[i]]))
        return casts

    def takes_narrow(self, ctx: Context, operands: Sequence[Any]) -> bool:
        """Whether these operands reach its rules still narrow, on this context's engine."""
        return self.narrow

    def stored_type(self, operands: Sequence[Any]) -> np.dtype:
        """For an op that does not take narrow operands: its float32 results are rounded to this
        dtype, if that is narrow."""
        return result_type(*operands)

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
    """A constant that was a list of Python floats: like a Python float, it takes the dtype of
    the floats that it meets."""

    __slots__ = ()


def _serves_as(operand: Any, dtype: np.dtype) -> bool:
    own = getattr(operand, "dtype", BOOL)
    return dtype in (own, widened(own))


def result_type(*operands: Any) -> np.dtype:
    """The widest float tensor's dtype. With none: float32 if a Python float takes part, else int64,
    else bool."""
    found, has_weak = BOOL, False
    for operand in operands:
        if isinstance(operand, Weak | float):
            has_weak = True
        elif isinstance(operand, Tensor | Spec):
            found = promote(found, operand.dtype)
        elif type(operand) is int:
            found = promote(found, INT64)
    return FLOAT32 if has_weak and not is_float(found) else found


def float_type(*operands: Any) -> np.dtype:
    """`result_type` for an op that computes in floats."""
    dtype = result_type(*operands)
    return dtype if is_float(dtype) else FLOAT32
