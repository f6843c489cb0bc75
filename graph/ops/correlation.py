"""The three products behind every convolution.

A convolution ties an input, a weight and an output together, and any two of them give the third.
The output comes from the convolution itself, the input from its transpose, and the weight from its
gradient. The gradient of each product is the other two, so derivatives of any order run on the same
three kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from graph.core.context import Context
from graph.core.definition import Composite, backpropagate
from graph.core.expansion import Operand, full
from graph.core.leaves import apply
from graph.core.value import Value
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.view import swapaxes
from graph.ops.window import Window, as_images, in_two_axes, unfold, window_taps

INPUT, WEIGHT, OUTPUT = range(3)
KERNELS = ("conv2d_dx", "conv2d_dw", "conv2d")  # the one that gives each of those


class Correlation(NamedTuple):
    """The geometry of a convolution. Its methods take `known`, which maps two of INPUT, WEIGHT and
    OUTPUT to their operands, and find the third."""

    shapes: tuple[Shape, Shape, Shape]
    window: Window
    groups: int

    def launch(self, ctx: Context, known: dict[int, Tensor], bias: Tensor | None = None) -> Tensor:
        """Only the output takes a bias."""
        wanted, axes = _missing(known), len(self.window)
        result = ctx.empty(self.shapes[wanted], next(iter(known.values())).dtype)
        given = {**known, wanted: result}
        x, weight, y = (
            as_images(ctx, given[role], axes, (prod(shape[: -axes - 1]), shape[-axes - 1]))
            for role, shape in enumerate(self.shapes)
        )
        _, stride, before, _, dilation = zip(*in_two_axes(self.window))
        ins = ((y, weight), (y, x), (x, weight, bias))[wanted]
        params = *stride, *before, *dilation, self.groups
        ctx.launch(KERNELS[wanted], ((x, weight, y)[wanted],), ins, params)
        return result

    def define(self, known: dict[int, Operand]) -> Value:
        """A matmul by group, with the windows of the input as columns."""
        wanted, axes = _missing(known), len(self.window)
        dtype = next(iter(known.values())).dtype
        x, weight, y = (known.get(i, full(shape, dtype, 0)) for i, shape in enumerate(self.shapes))
        batch, windows = prod(x.shape[: -axes - 1]), prod(y.shape[-axes:])
        outs, terms = weight.shape[0] // self.groups, prod(weight.shape[1:])
        columns = unfold(x, window_taps(self.window, x.shape, y.shape), 0)
        columns = columns.reshape(batch, self.groups, terms, windows)
        matrix = weight.reshape(self.groups, outs, terms)
        if wanted == OUTPUT:
            return (matrix @ columns).reshape(y.shape)
        rows = y.reshape(batch, self.groups, outs, windows)
        if wanted == WEIGHT:
            return (rows @ swapaxes(columns, 2, 3)).sum(0).reshape(weight.shape)
        # Adding the columns back into their windows (col2im) is the gradient of unfolding them.
        (folded,) = backpropagate([columns], [swapaxes(matrix, 1, 2) @ rows], [x])
        assert folded is not None
        return folded

    def gradients(self, known: dict[int, Operand], grad: Value) -> list[Value]:
        """The gradients of the known operands, in their order, from that of the third."""
        given = {**known, _missing(known): grad}
        others = [{role: given[role] for role in given if role != wanted} for wanted in known]
        return [apply(_Product(self, tuple(pair)), *pair.values()) for pair in others]


def _missing(known: Sequence[int] | dict[int, Any]) -> int:
    return INPUT + WEIGHT + OUTPUT - sum(known)


class _Product(Composite):
    """It appears only inside gradient rules, so it has no `backward` of its own."""

    name = "correlation"
    kernels = KERNELS

    def __init__(self, correlation: Correlation, roles: tuple[int, ...]) -> None:
        self.correlation, self.roles = correlation, roles

    def infer(self, first: Tensor, second: Tensor) -> Spec:
        return Spec(self.correlation.shapes[_missing(self.roles)], first.dtype)

    def define(self, ctx: Context, *operands: Operand) -> Value:
        return self.correlation.define(dict(zip(self.roles, operands)))

    def forward(self, ctx: Context, *operands: Tensor) -> Tensor:
        return self.correlation.launch(ctx, dict(zip(self.roles, operands)))

    def vjp(self, ctx: Context, grad: Operand, *operands: Operand) -> list[Value]:
        return self.correlation.gradients(dict(zip(self.roles, operands)), grad)
