"""Trigonometric and hyperbolic functions, and their inverses."""

from graph.core.value import Value
from graph.ops.activation import sigmoid
from graph.ops.elementwise import Elementwise, binary, unary
from graph.ops.power import hypot, sqrt
from graph.ops.samples import between
from graph.ops.selection import where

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


def _sin_grad(g: Value, x: Value) -> Value:
    return g * cos(x)


def _sinh_grad(g: Value, x: Value) -> Value:
    return g * cosh(x)


def _arcsin_grad(g: Value, x: Value) -> Value:
    return g / sqrt((1 - x) * (1 + x))


def _over_squares(x: Value, a: Value, b: Value) -> Value:
    """x / (a^2 + b^2), with no square to overflow, and zero at the origin."""
    radius = hypot(a, b)
    radius = where(radius == 0, 1, radius)
    return x / radius / radius


def _tanh_grad(g: Value, x: Value) -> Value:
    # 1 - y^2 would cancel for a large x, and cosh would overflow.
    return g * (4 * sigmoid(2 * x) * sigmoid(-2 * x))


sin = unary(Elementwise("sin", x=("sin_grad(g, x)", _sin_grad)))
cos = unary(Elementwise("cos", x=("cos_grad(g, x)", lambda g, x: -g * sin(x))))
tan = unary(
    Elementwise("tan", x=("tan_grad(g, y)", lambda g, y: g * (1 + y * y))), between(-1.3, 1.3)
)
arcsin = unary(Elementwise("arcsin", x=("arcsin_grad(g, x)", _arcsin_grad)), _UNIT)
arccos = unary(
    Elementwise("arccos", x=("arccos_grad(g, x)", lambda g, x: -_arcsin_grad(g, x))), _UNIT
)
arctan = unary(Elementwise("arctan", x=("arctan_grad(g, x)", lambda g, x: g / (1 + x * x))))
arctan2 = binary(
    Elementwise(
        "arctan2",
        a=("arctan2_grad_a(g, a, b)", lambda g, a, b: g * _over_squares(b, a, b)),
        b=("arctan2_grad_b(g, a, b)", lambda g, a, b: g * _over_squares(-a, a, b)),
    ),
    doc="The angle of the point whose y is `a` and whose x is `b`.",
    differs="The gradient at the origin is zero.",
)

sinh = unary(Elementwise("sinh", x=("sinh_grad(g, x)", _sinh_grad)))
cosh = unary(Elementwise("cosh", x=("cosh_grad(g, x)", lambda g, x: g * sinh(x))))
tanh = unary(Elementwise("tanh", x=("tanh_grad(g, x)", _tanh_grad)))
arcsinh = unary(Elementwise("arcsinh", x=("arcsinh_grad(g, x)", lambda g, x: g / hypot(x, 1))))
arccosh = unary(
    Elementwise("arccosh", x=("arccosh_grad(g, x)", lambda g, x: g / sqrt((x - 1) * (x + 1)))),
    between(1.1, 4),
)
arctanh = unary(
    Elementwise("arctanh", x=("arctanh_grad(g, x)", lambda g, x: g / ((1 - x) * (1 + x)))), _UNIT
)
