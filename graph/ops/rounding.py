"""Rounding and the sign. Their gradient is zero, and integers stay integers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64, is_float
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.ops.arguments import check_int
from graph.ops.elementwise import Elementwise, binary, unary
from graph.ops.samples import binary_samples, either_sign, fractions, integers, unary_samples
from graph.ops.selection import where

__all__ = ["ceil", "floor", "floor_divide", "round", "sign", "trunc"]

_BETWEEN_STEPS = fractions(0.2, 0.8)

sign = unary(
    Elementwise("sign", x=None),
    doc="-1, 0 or 1.",
    differs="The sign of NaN is NaN, as in NumPy.",
)
floor = unary(Elementwise("floor", x=None), _BETWEEN_STEPS, "Rounds down.")
ceil = unary(Elementwise("ceil", x=None), _BETWEEN_STEPS, "Rounds up.")
trunc = unary(Elementwise("trunc", x=None), _BETWEEN_STEPS, "Rounds towards zero.")
floor_divide = binary(
    Elementwise("floor_divide", a=None, b=None),
    binary_samples(_BETWEEN_STEPS, either_sign(1, 1.02), exact=integers(1, 9)),
    doc="`a // b`, the quotient rounded down.",
    twin=lambda torch, a, b: torch.div(a, b, rounding_mode="floor"),
    differs="An integer quotient by zero is zero, where PyTorch raises.",
)

_ROUND = Elementwise("round", x=None)


class RoundToDecimals(Composite):
    name = "round"
    differentiable = False

    def __init__(self, decimals: int) -> None:
        self.decimals = decimals

    def infer(self, x: Tensor) -> Spec:
        dtype = INT64 if x.dtype == BOOL else x.dtype
        most = len(str(int((np.finfo if is_float(dtype) else np.iinfo)(dtype).max))) - 1
        if abs(self.decimals) > most:
            raise GraphError(f"decimals is {-most} to {most} for {dtype}, not {self.decimals}")
        return Spec(x.shape, dtype)

    def define(self, ctx: Context, x: Operand) -> Value:
        scale = 10 ** abs(self.decimals)
        if not is_float(x.dtype):
            whole = x.astype(INT64)
            if self.decimals > 0:
                return whole
            below, rest = whole // scale, whole % scale
            return (below + (2 * rest + below % 2 > scale)) * scale
        if self.decimals < 0:
            return round(x / float(scale)) * float(scale)
        # From this size on a product has no fraction to drop, and it may have overflowed.
        scaled, whole_from = x * float(scale), 1 / float(np.finfo(x.dtype).eps)
        return where(abs(scaled) < whole_from, round(scaled) / float(scale), x)


def _round_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield from unary_samples(fractions(0.6, 1.4))(rng)
    yield Sample(fractions(0.6, 1.4)(rng, (2, 19)) / 100, 2)
    yield Sample(fractions(0.6, 1.4)(rng, (2, 19)) * 10, decimals=-1)
    yield Sample(integers(-9, 9)(rng, (11,)))


@register(
    _round_samples,
    lambda torch, x, decimals=0: x.round(decimals=decimals) if decimals else x.round(),
)
def round(x: Any, decimals: int = 0) -> Value:
    """To the nearest multiple of `10 ** -decimals`. A half goes to the even side."""
    decimals = check_int(decimals, "round: decimals")
    return apply(RoundToDecimals(decimals) if decimals else _ROUND, x)
