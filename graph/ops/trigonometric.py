"""Trigonometric and hyperbolic functions, and their inverses."""

from collections.abc import Sequence

from numpy.polynomial.polynomial import polyder, polymul

from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.value import Value
from graph.engines.tensor import Spec, Tensor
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


class _TanhDerivative(Op):
    """A derivative of tanh, of any order: sech(x)^2 times a polynomial in y = tanh(x).

    The first factor comes from x, since 1 - y^2 would cancel where x is large. The next derivative
    is again one op, so each order adds one product to a gradient and not a tree of them.
    """

    name = "tanh_derivative"

    def __init__(self, coefficients: Sequence[float] = (1.0,)) -> None:
        self.coefficients = coefficients

    def infer(self, x: Tensor) -> Spec:
        return x.spec

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        slope = ctx.map("tanh_grad", ctx.output(), 1.0, x)
        *lower, total = self.coefficients
        if not lower:
            return slope
        y = ctx.map("tanh", ctx.output(), x)
        polynomial: Tensor | float = total
        for coefficient in reversed(lower):
            polynomial = ctx.map("multiply", ctx.output(), y, polynomial)
            if coefficient:
                polynomial = ctx.map("add", ctx.output(), polynomial, coefficient)
        return ctx.map("multiply", ctx.output(), slope, polynomial)

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        following = polyder(polymul(self.coefficients, (1, 0, -1)))  # dy/dx is 1 - y^2
        return (grad * apply(_TanhDerivative(following.tolist()), x),)


def _tanh_grad(g: Value, x: Value) -> Value:
    return g * apply(_TanhDerivative(), x)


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
