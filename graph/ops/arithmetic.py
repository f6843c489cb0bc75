"""Arithmetic. On integers it stays in int64 and wraps, except that a quotient is a float."""

from graph.core.value import Value
from graph.ops.elementwise import Elementwise, binary, unary
from graph.ops.samples import binary_samples, either_sign, fractions, integers
from graph.ops.selection import KEEPS_NAN, keep_nan
from graph.ops.view import stop_gradient

__all__ = ["abs", "add", "divide", "multiply", "negative", "reciprocal", "remainder", "subtract"]

_ANY = binary_samples(exact=integers(-9, 9))


def _remainder_grad_b(g: Value, a: Value, b: Value) -> Value:
    return -g * stop_gradient((a - a % b) / b)  # the quotient, rounded down


def _abs_grad(g: Value, x: Value) -> Value:
    return keep_nan(g * ((x > 0) - (x < 0)), x)


add = binary(Elementwise("add", a="g", b="g"), _ANY)
subtract = binary(Elementwise("subtract", a="g", b="negative(g)"), _ANY)
multiply = binary(Elementwise("multiply", a="multiply(g, b)", b="multiply(g, a)"), _ANY)
divide = binary(
    Elementwise(
        "divide", a="divide(g, b)", b=("divide_grad_b(g, b, y)", lambda g, b, y: -g * (y / b))
    )
)
remainder = binary(
    Elementwise("remainder", a="g", b=("remainder_grad_b(g, a, b)", _remainder_grad_b)),
    binary_samples(fractions(0.2, 0.8), either_sign(1, 1.02), exact=integers(1, 9)),
    doc="`a % b`, which has the sign of `b`.",
    differs="An integer remainder by zero is zero, where PyTorch raises.",
)
negative = unary(Elementwise("negative", x="negative(g)"))
abs = unary(Elementwise("abs", x=("abs_grad(g, x)", _abs_grad)), differs=KEEPS_NAN)
reciprocal = unary(
    Elementwise("reciprocal", x=("reciprocal_grad(g, y)", lambda g, y: -g * (y * y)))
)
