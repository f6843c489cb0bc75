"""Special functions, as distributions use them. Most compute in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, nan, pi, sqrt
from typing import Any

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.dtypes import FLOAT64
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.operands import cast
from graph.torch.lower.table import rule
from graph.torch.rules.derivatives import WithDerivatives
from graph.torch.rules.promotion import Scalar, binary, unary

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_SHIFT = 10  # from here on, the asymptotic series of the gamma function are exact in float64
_ERF_SLOPE = 2 / sqrt(pi)
_LOG_ROOT_TWO_PI = 0.9189385332046728


def _in_float64(function: Callable[[Value], Value]) -> Callable[[Operand], Value]:
    return lambda x: function(x.astype(FLOAT64)).astype(x.dtype)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _angle(x: Value) -> Value:
    """pi * x, less whole half turns. Where x is positive it is a stand-in that is never a pole."""
    return pi * ops.where(x > 0, 0.25, x - ops.round(x))


def _lgamma(x: Value) -> Value:
    """Stirling's series, after Gamma(z + 1) = z Gamma(z) and the reflection of a negative x."""
    z = ops.where(x > 0, x, 1 - x)
    product = small = ops.minimum(z, _SHIFT)
    for k in range(1, _SHIFT):
        product = product * (small + k)
    w = ops.where(z < _SHIFT, z + _SHIFT, z)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    y = (w - 0.5) * ops.log(w) - w + _LOG_ROOT_TWO_PI + _polynomial(1 / (w * w), terms) / w
    y = ops.where((z == 1) | (z == 2), 0, y - ops.where(z < _SHIFT, ops.log(product), 0))
    y = ops.where(x > 0, y, ops.log(pi / abs(ops.sin(_angle(x)))) - y)
    return ops.where(ops.isinf(x), inf, y)


def _digamma(x: Value) -> Value:
    z = ops.where(x > 0, x, 1 - x)
    w, terms = z + _SHIFT, [0, *[b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]]
    y = ops.log(w) - 0.5 / w - _polynomial(1 / (w * w), terms)
    for k in range(_SHIFT):
        y = y - 1 / (z + k)
    reflected = ops.where(x == ops.round(x), nan, y - pi / ops.tan(_angle(x)))
    return ops.where(x > 0, y, ops.where(x == 0, -1 / x, reflected))


def _trigamma(x: Value) -> Value:
    z = ops.where(x > 0, x, 1 - x)
    w = z + _SHIFT
    y = (_polynomial(1 / (w * w), [1, *_BERNOULLI]) + 0.5 / w) / w
    for k in range(_SHIFT):
        y = y + 1 / ops.square(z + k)
    return ops.where(x > 0, y, ops.square(pi / ops.sin(_angle(x))) - y)


def _erfc(x: Value) -> Value:
    """In the tail 1 - erf would cancel. The normal distribution function in GELU does not."""
    u = -sqrt(2) * ops.clip(x, 0.5, 30)
    return ops.where(x < 0.5, 1 - ops.erf(x), 2 * ops.gelu(u) / u)


def _erfinv(x: Value) -> Value:
    """A guess with three digits (Winitzki's), which each of Halley's steps triples."""
    size = abs(x)
    logarithm = ops.log1p(-size) + ops.log1p(size)
    ratio, middle = -logarithm / 0.147, 2 / (0.147 * pi) + logarithm / 2
    y = ops.sqrt(abs(ratio) / (ops.sqrt(middle * middle + ratio) + middle))
    for _ in range(3):
        excess = ops.where(size < 0.5, ops.erf(y) - size, (1 - size) - _erfc(y))
        y = y - excess / (_ERF_SLOPE * ops.exp(-y * y) + y * excess)
    return ops.sign(x) * ops.where(size == 1, inf, y)


def _sinc(x: Value) -> Value:
    """The branch that is not taken must stay finite, or its zero gradient would become NaN."""
    angle = pi * ops.where(x == 0, 1, x)
    return ops.where(x == 0, 1, ops.sin(angle) / angle)


def _logaddexp(a: Any, b: Any) -> Value:
    return ops.maximum(a, b) + ops.log1p(ops.exp(-abs(_difference(a, b))))


def _difference(a: Any, b: Any) -> Value:
    """Equal infinities differ by zero."""
    return ops.where(a == b, 0, a - b)


def _xlogy(x: Any, y: Any, logarithm: Callable[[Any], Value]) -> Value:
    return ops.where((x == 0) & ops.logical_not(ops.isnan(y)), 0, x * logarithm(y))


def _times_logarithm(name: str, logarithm: Callable[[Any], Value], pole: int) -> Any:
    op = WithDerivatives(
        name,
        lambda x, y: _xlogy(x, y, logarithm),
        lambda g, x, y: ops.where((x == 0) & (y <= pole), 0, _xlogy(g, y, logarithm)),
        lambda g, x, y: g * x / (y - pole),
    )

    def times_logarithm(x: Scalar, other: Scalar, result: Var) -> Value:
        return op(cast(x, result.dtype), cast(other, result.dtype))

    return times_logarithm


digamma = WithDerivatives(
    "digamma", _in_float64(_digamma), lambda g, x: g * _in_float64(_trigamma)(x)
)
lgamma = WithDerivatives("lgamma", _in_float64(_lgamma), lambda g, x: g * digamma(x))
erfc = WithDerivatives("erfc", _in_float64(_erfc), lambda g, x: g * (-_ERF_SLOPE * ops.exp(-x * x)))
erfinv: WithDerivatives = WithDerivatives(
    "erfinv", _in_float64(_erfinv), lambda g, x: g * (ops.exp(ops.square(erfinv(x))) / _ERF_SLOPE)
)
logaddexp = WithDerivatives(
    "logaddexp",
    _logaddexp,
    lambda g, a, b: g * ops.sigmoid(_difference(a, b)),
    lambda g, a, b: g * ops.sigmoid(_difference(b, a)),
)

rule(aten.lgamma, prims.lgamma)(unary(lgamma))
rule(aten.digamma, prims.digamma)(unary(digamma))
rule(aten.erfc, prims.erfc)(unary(erfc))
rule(aten.erfinv, prims.erf_inv)(unary(erfinv))
rule(aten.sinc)(unary(_in_float64(_sinc)))
rule(aten.logaddexp)(binary(logaddexp))
rule(aten.xlogy)(_times_logarithm("xlogy", ops.log, 0))
rule(aten.special_xlog1py)(_times_logarithm("xlog1py", ops.log1p, -1))
