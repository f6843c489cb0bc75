"""Trigonometric and hyperbolic functions, and their inverses."""

from graph.ops.elementwise import Elementwise, binary, unary
from graph.ops.samples import between

__all__ = [
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "cos",
    "cosh",
    "sin",
    "sinh",
    "tan",
    "tanh",
]

_UNIT = between(-0.9, 0.9)

sin = unary(Elementwise("sin", x="sin_grad(g, x)"))
cos = unary(Elementwise("cos", x="cos_grad(g, x)"))
tan = unary(Elementwise("tan", x="tan_grad(g, y)"), between(-1.3, 1.3))
arcsin = unary(Elementwise("arcsin", x="arcsin_grad(g, x)"), _UNIT)
arccos = unary(Elementwise("arccos", x="arccos_grad(g, x)"), _UNIT)
arctan = unary(Elementwise("arctan", x="arctan_grad(g, x)"))
arctan2 = binary(
    Elementwise("arctan2", a="arctan2_grad_a(g, a, b)", b="arctan2_grad_b(g, a, b)"),
    doc="The angle of the point whose y is `a` and whose x is `b`.",
    differs="The gradient at the origin is zero.",
)

sinh = unary(Elementwise("sinh", x="sinh_grad(g, x)"))
cosh = unary(Elementwise("cosh", x="cosh_grad(g, x)"))
tanh = unary(Elementwise("tanh", x="tanh_grad(g, x)"))
arcsinh = unary(Elementwise("arcsinh", x="arcsinh_grad(g, x)"))
arccosh = unary(Elementwise("arccosh", x="arccosh_grad(g, x)"), between(1.1, 4))
arctanh = unary(Elementwise("arctanh", x="arctanh_grad(g, x)"), _UNIT)
