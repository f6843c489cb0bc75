"""Exponentials, logarithms and the error function."""

import math

from graph.core.value import Value
from graph.ops.elementwise import Elementwise, unary
from graph.ops.samples import POSITIVE, between

__all__ = ["erf", "exp", "exp2", "expm1", "log", "log1p", "log2", "log10"]

_LN2, _LN10 = 0.6931471805599453, 2.302585092994046


def _erf_grad(g: Value, x: Value) -> Value:
    return g * (2 / math.sqrt(math.pi) * exp(-x * x))


exp = unary(Elementwise("exp", x=("exp_grad(g, y)", lambda g, y: g * y)))
exp2 = unary(Elementwise("exp2", x=("exp2_grad(g, y)", lambda g, y: g * (y * _LN2))))
expm1 = unary(Elementwise("expm1", x=("expm1_grad(g, x)", lambda g, x: g * exp(x))))
log = unary(Elementwise("log", x="divide(g, x)"), POSITIVE)
log2 = unary(Elementwise("log2", x=("log2_grad(g, x)", lambda g, x: g / (x * _LN2))), POSITIVE)
log10 = unary(Elementwise("log10", x=("log10_grad(g, x)", lambda g, x: g / (x * _LN10))), POSITIVE)
log1p = unary(
    Elementwise("log1p", x=("log1p_grad(g, x)", lambda g, x: g / (1 + x))), between(-0.8, 3)
)
erf = unary(Elementwise("erf", x=("erf_grad(g, x)", _erf_grad)))
