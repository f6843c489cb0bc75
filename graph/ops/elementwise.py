"""The one Op behind every elementwise op, and the short forms that register one."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graph.core.context import Context
from graph.core.expansion import Operand, cast
from graph.core.leaves import apply
from graph.core.op import Op, float_type, result_type
from graph.core.registry import REGISTRY, Samples, register
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64, is_float, is_narrow, widened
from graph.engines.errors import GraphError
from graph.engines.program import INTEGER_FORMULAS, Program, single
from graph.engines.tensor import Spec, Tensor
from graph.ops.common import broadcast_shapes, sum_to, unbroadcast
from graph.ops.samples import NONZERO, Draw, binary_samples, on_tensors, unary_samples

# NumPy keeps these in bool. Any other arithmetic on booleans counts them as integers.
_CLOSED_ON_BOOL = {"add", "multiply", "abs", "maximum", "minimum", "clip", "where"}


Partial = str | tuple[str, Callable[..., Value]] | None


class _Call(NamedTuple):
    formula: str
    args: tuple[int | str, ...]  # a place in (*operands, y, g), or the text of a number
    definition: Callable[..., Value] | None = None  # in ops, if the formula is not itself an op

    def __reduce__(self) -> tuple[Any, ...]:
        return _defined, self[:2]  # a definition is often a lambda, which cannot be pickled


_DEFINITIONS: dict[str, Callable[..., Value]] = {}


def _defined(formula: str, args: tuple[int | str, ...]) -> _Call:
    return _Call(formula, args, _DEFINITIONS.get(formula))


class _Launch(NamedTuple):
    params: tuple[Program]  # with the call's numbers built in
    reads: list[int]  # places in the operands, or for a partial in (*saved, g)


class _Plan(NamedTuple):
    """A node's launches, cached until its shapes, dtypes or needs change."""

    forward: _Launch
    saves: list[int]  # places in (*operands, y)
    partials: list[tuple[int, _Launch | None]]  # by operand; None passes g through


def _parse(given: str | tuple[str, Callable[..., Value]], names: list[str]) -> _Call:
    text, definition = (given, None) if isinstance(given, str) else given
    formula, *args = re.findall(r"[-\w.]+", text)
    places = tuple(names.index(arg) if arg in names else arg for arg in args)
    if definition is not None:
        _DEFINITIONS.setdefault(formula, definition)
    return _Call(formula, places, definition)


class Elementwise(Op):
    """One formula of csrc/kernels/shared/formulas.h, on operands that broadcast.

    The keywords name the operands, in order, and give the partial for each. That is a call on the
    operands, the result y, the gradient g and numbers. It calls either an op, as "multiply(g, b)"
    does, or a `_grad` formula, which comes paired with its definition in ops:

        x=("exp_grad(g, y)", lambda g, y: g * y)

    The formula serves `backward`, and the definition serves gradients that nest. A partial may also
    be plain "g", or None for no gradient. Forward saves just what the needed partials read. It
    calls the formula of the op's name on all operands, unless `call` says otherwise.
    """

    numbers = True
    narrow = True

    def __init__(self, name: str, call: str | None = None, /, **partials: Partial) -> None:
        self.name = name
        names = [*partials, "y", "g"]
        self._call = _parse(call or f"{name}({', '.join(partials)})", names)
        self._partials = [_parse(it, names) if it else None for it in partials.values()]
        self.differentiable = any(self._partials)

    def result_type(self, operands: Sequence[Any]) -> np.dtype:
        if self._call.formula not in INTEGER_FORMULAS:
            return float_type(*operands)
        dtype = result_type(*operands)
        return INT64 if dtype == BOOL and self._call.formula not in _CLOSED_ON_BOOL else dtype

    def working_type(self, operands: Sequence[Any], result: np.dtype) -> np.dtype:
        return INT64 if result == BOOL else result

    def infer(self, *operands: Any) -> Spec:
        shape = broadcast_shapes(*[x.shape for x in operands if isinstance(x, Tensor)])
        return Spec(shape, self.result_type(operands))

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        (params, reads), saves, _ = ctx.memo.get(ctx.needs) or self._plan(ctx, operands)
        y = ctx.output()
        ctx.launch("map", (y,), [operands[place] for place in reads], params)
        if saves:
            values = (*operands, y)
            ctx.save(*[values[place] for place in saves])
        return y

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor | None]:
        plan = ctx.memo[ctx.needs]
        values = (*ctx.saved, grad) if plan.saves else (grad,)
        grads: list[Tensor | None] = [None] * len(self._partials)
        for position, launch in plan.partials:
            full = grad
            if launch is not None:
                # Terms that are about to be summed are not rounded first.
                shape, dtype = ctx.spec
                full = ctx.empty(
                    shape, dtype if shape == ctx.inputs[position].shape else widened(dtype)
                )
                ctx.launch("map", (full,), [values[place] for place in launch.reads], launch.params)
            grads[position] = unbroadcast(ctx, full, ctx.inputs[position].shape)
        return grads

    def has_gradient(self, position: int) -> bool:
        return self._partials[position] is not None

    def vjp(self, ctx: Context, grad: Operand, *operands: Any) -> list[Value | None]:
        # As in the formulas, numbers and integers take the result's dtype before any arithmetic.
        values: list[Value] = [
            x if isinstance(x, Operand) and call is None else cast(x, grad.dtype)
            for x, call in zip(operands, self._partials)
        ]
        values += [apply(self, *values), grad]
        grads: list[Value | None] = [None] * len(operands)
        for position, call in enumerate(self._partials):
            if call is None or not ctx.needs[position]:
                continue
            full: Value = grad
            if call.args:
                args = [values[arg] if isinstance(arg, int) else float(arg) for arg in call.args]
                full = (call.definition or self._op_named(call.formula))(*args)
            grads[position] = sum_to(full, grad.shape, operands[position].shape)
        return grads

    def _op_named(self, formula: str) -> Callable[..., Value]:
        if formula not in REGISTRY:
            raise GraphError(f"the partial {formula} of {self.name} needs its definition in ops")
        return REGISTRY[formula].function

    def _plan(self, ctx: Context, operands: Sequence[Any]) -> _Plan:
        dtype = self.working_type(operands, ctx.spec.dtype)
        # For each of (*operands, y, g), its number, or None for a tensor.
        numbers = [None if isinstance(x, Tensor) else x for x in operands] + [None, None]
        g = len(numbers) - 1
        if ctx.spec.dtype == BOOL and is_narrow(dtype):  # so that x == 0.1 where x was set to 0.1
            numbers = [x if x is None else float(dtype.type(x)) for x in numbers]

        def bind(call: _Call, places: Sequence[int | str]) -> _Launch:
            args = tuple(numbers[arg] if isinstance(arg, int) else float(arg) for arg in call.args)
            reads = [places.index(arg) for arg, number in zip(call.args, args) if number is None]
            return _Launch((single(call.formula, dtype, args),), reads)

        wanted = {
            position: call
            for position, (call, needed) in enumerate(zip(self._partials, ctx.needs))
            if call and needed and is_float(ctx.inputs[position].dtype)
        }
        read = {arg for call in wanted.values() for arg in call.args}
        saves = [place for place in range(g) if place in read and numbers[place] is None]
        partials = [
            (i, bind(call, [*saves, g]) if call.args else None) for i, call in wanted.items()
        ]
        plan = ctx.memo[ctx.needs] = _Plan(bind(self._call, range(g)), saves, partials)
        return plan


def _register(function: Any, op: Op, doc: str, samples: Samples, **fields: Any) -> Any:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = doc or f"`{op.name}` of each element."
    return register(samples, fields.pop("twin", None) or on_tensors(op.name), **fields)(function)


def unary(op: Op, draw: Draw = NONZERO, doc: str = "", **fields: Any) -> Callable[[Any], Value]:
    """Registers the function of an op with one operand. `draw` keeps samples in its domain."""

    def function(x: Any) -> Value:
        return apply(op, x)

    return _register(function, op, doc, unary_samples(draw), **fields)


def binary(
    op: Op, samples: Samples | None = None, doc: str = "", **fields: Any
) -> Callable[[Any, Any], Value]:
    """Registers the function of an op with two operands."""

    def function(a: Any, b: Any) -> Value:
        return apply(op, a, b)

    return _register(function, op, doc, samples or binary_samples(), **fields)
