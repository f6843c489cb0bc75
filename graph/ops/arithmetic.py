"""Arithmetic. On integers it stays in int64 and wraps, except that a quotient is a float."""

from graph.ops.elementwise import Elementwise, binary, unary
from graph.ops.samples import binary_samples, either_sign, fractions, integers

__all__ = ["abs", "add", "divide", "multiply", "negative", "reciprocal", "remainder", "subtract"]

_ANY = binary_samples(exact=integers(-9, 9))

add = binary(Elementwise("add", a="g", b="g"), _ANY)
subtract = binary(Elementwise("subtract", a="g", b="negative(g)"), _ANY)
multiply = binary(Elementwise("multiply", a="multiply(g, b)", b="multiply(g, a)"), _ANY)
divide = binary(Elementwise("divide", a="divide(g, b)", b="divide_grad_b(g, b, y)"))
remainder = binary(
    Elementwise("remainder", a="g", b="remainder_grad_b(g, a, b)"),
    binary_samples(fractions(0.2, 0.8), either_sign(1, 1.02), exact=integers(1, 9)),
    doc="`a % b`, which has the sign of `b`.",
    differs="An integer remainder by zero is zero, where PyTorch raises.",
)
negative = unary(Elementwise("negative", x="negative(g)"))
abs = unary(Elementwise("abs", x="abs_grad(g, x)"), differs="NaN propagates through the gradient.")
reciprocal = unary(Elementwise("reciprocal", x="reciprocal_grad(g, y)"))
