"""The one Op behind every elementwise op, and the short forms that register one."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graph.core.context import Context
from graph.core.leaves import apply
from graph.core.op import Op, float_type, result_type
from graph.core.registry import Sample, Samples, register
from graph.core.value import Value
from graph.engines.program import INTEGER_FORMULAS, single
from graph.engines.tensor import BOOL, INT64, Shape, Spec, Tensor
from graph.ops.common import broadcast_shapes, unbroadcast

# NumPy keeps these in bool. Any other arithmetic on booleans counts them as integers.
_CLOSED_ON_BOOL = {"add", "multiply", "abs", "maximum", "minimum", "clip", "where"}


class _Call(NamedTuple):
    formula: str
    args: tuple[int | str, ...]  # a place in (*operands, y, g), or the text of a number


def _parse(text: str, names: list[str]) -> _Call:
    formula, *args = re.findall(r"[-\w.]+", text)
    return _Call(formula, tuple(names.index(arg) if arg in names else arg for arg in args))


class Elementwise(Op):
    """One formula of csrc/kernels/shared/formulas.h, on operands that broadcast.

    The keywords name the operands, in order, and give the partial for each: a call such as
    "divide_grad_b(g, b, y)" on the operands, the result y, the gradient g and numbers; plain "g";
    or None for no gradient. Forward saves just what the needed partials read. It calls the formula
    of the op's name on all operands, unless `call` says otherwise.
    """

    numbers = True

    def __init__(self, name: str, call: str | None = None, /, **partials: str | None) -> None:
        self.name = name
        names = [*partials, "y", "g"]
        self._call = _parse(call or f"{name}({', '.join(partials)})", names)
        self._partials = [_parse(text, names) if text else None for text in partials.values()]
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
        y = self._run(ctx, self._call, operands)
        if True in ctx.needs:
            values = (*operands, y)
            if places := self._saved_places(ctx):
                ctx.save(*[values[place] for place in places])
        return y

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor | None]:
        values = [*ctx.inputs, None, grad]
        for place, tensor in zip(self._saved_places(ctx), ctx.saved):
            values[place] = tensor
        grads: list[Tensor | None] = []
        for needed, partial, operand in zip(ctx.needs, self._partials, ctx.inputs):
            if needed and partial and operand.dtype.kind == "f":
                full = self._run(ctx, partial, values) if partial.args else grad
                grads.append(unbroadcast(ctx, full, operand.shape))
            else:
                grads.append(None)
        return grads

    def _saved_places(self, ctx: Context) -> list[int]:
        places = ctx.memo.get(ctx.needs)
        if places is None:
            wanted = [call for call, needed in zip(self._partials, ctx.needs) if call and needed]
            read = {arg for call in wanted for arg in call.args}
            specs = enumerate((*ctx.inputs, ctx.spec))
            places = ctx.memo[ctx.needs] = [
                i for i, x in specs if i in read and isinstance(x, Spec)
            ]
        return places

    def _run(self, ctx: Context, call: _Call, values: Sequence[Any]) -> Tensor:
        params, places = ctx.memo.get(call) or self._bind(ctx, call, values)
        out = ctx.output()
        ctx.launch("map", (out,), [values[place] for place in places], params)
        return out

    def _bind(self, ctx: Context, call: _Call, values: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The program of a call, with its numbers built in, and the places of its tensors."""
        given = [values[arg] if isinstance(arg, int) else float(arg) for arg in call.args]
        numbers = tuple([None if isinstance(x, Tensor) else x for x in given])
        program = single(call.formula, self.working_type(values, ctx.spec.dtype), numbers)
        places = [arg for arg, number in zip(call.args, numbers) if number is None]
        ctx.memo[call] = bound = (program,), places
        return bound


Draw = Callable[[np.random.Generator, Shape], np.ndarray]


def between(low: float, high: float) -> Draw:
    return lambda rng, shape: rng.uniform(low, high, shape)


def either_sign(low: float, high: float) -> Draw:
    return lambda rng, shape: np.asarray(rng.uniform(low, high, shape) * rng.choice([-1, 1], shape))


def fractions(low: float, high: float) -> Draw:
    """Whole numbers plus a fraction in this range: two ranges that are apart never tie."""
    return lambda rng, shape: np.asarray(rng.integers(-3, 3, shape) + rng.uniform(low, high, shape))


def integers(low: int, high: int) -> Draw:
    return lambda rng, shape: rng.integers(low, high + 1, shape)


def booleans(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.asarray(rng.random(shape) < 0.5)


NONZERO, POSITIVE = either_sign(0.1, 3), between(0.2, 4)


def unary_samples(draw: Draw = NONZERO, *options: dict[str, Any]) -> Samples:
    def samples(rng: np.random.Generator) -> Iterator[Sample]:
        for shape in ((3, 7), (37,), (), (0, 3)):
            yield Sample(draw(rng, shape))
        for keywords in options:
            yield Sample(draw(rng, (2, 19)), **keywords)

    return samples


def binary_samples(a: Draw = NONZERO, b: Draw = NONZERO, exact: Draw | None = None) -> Samples:
    """`exact` draws integers, for an op that has an integer form."""

    def samples(rng: np.random.Generator) -> Iterator[Sample]:
        for left, right in (((3, 7), (3, 7)), ((2, 19), (19,)), ((4, 1), (2, 1, 3)), ((), (5,))):
            yield Sample(a(rng, left), b(rng, right))
        yield Sample(a(rng, (0, 3)), b(rng, (1, 3)))
        yield Sample(a(rng, (5,)), b(rng, ()).item())
        yield Sample(a(rng, ()).item(), b(rng, (5,)))
        if exact:
            yield Sample(exact(rng, (3, 5)), exact(rng, (5,)))

    return samples


def on_tensors(name: str) -> Callable[..., Any]:
    """The twin that calls `torch.<name>`, with any Python number as a tensor like its fellow."""

    def twin(torch: Any, *operands: Any) -> Any:
        like = next(x for x in operands if torch.is_tensor(x))
        tensors = [x if torch.is_tensor(x) else like.new_tensor(x) for x in operands]
        return getattr(torch, name)(*tensors)

    return twin


def _publish(function: Any, op: Op, doc: str, samples: Samples, **fields: Any) -> Any:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = doc or f"`{op.name}` of each element."
    return register(samples, fields.pop("twin", None) or on_tensors(op.name), **fields)(function)


def unary(op: Op, draw: Draw = NONZERO, doc: str = "", **fields: Any) -> Callable[[Any], Value]:
    """Registers the function of an op with one operand. `draw` keeps samples in its domain."""

    def function(x: Any) -> Value:
        return apply(op, x)

    return _publish(function, op, doc, unary_samples(draw), **fields)


def binary(
    op: Op, samples: Samples | None = None, doc: str = "", **fields: Any
) -> Callable[[Any, Any], Value]:
    """Registers the function of an op with two operands."""

    def function(a: Any, b: Any) -> Value:
        return apply(op, a, b)

    return _publish(function, op, doc, samples or binary_samples(), **fields)
