"""The cases of the ulp harness: elementwise functions, their budgets, and their exact forms.

The exact forms are evaluated in a wider float, so textbook formulas are accurate enough. An op
needs no case here: without one, the harness checks its samples against a default budget.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graph import ops
from graph.core.value import Value

Array = np.ndarray


@dataclass(frozen=True)
class UlpCase:
    """An elementwise function, held to a budget in value and in every partial derivative."""

    name: str
    budget: float
    """In units in the last place."""
    function: Callable[..., Value]
    exact: Callable[..., Sequence[Any]]
    """From NumPy arrays of a wider float: the value, then the partial for each argument."""
    points: Sequence[Any]
    """Numbers, or for several arguments tuples. Keep them away from cancellation."""
    sweep: bool = False
    """Also check it over the whole range of the dtype. Only for one argument."""
    bfloat16_budget: float | None = None
    """Its budget in bfloat16's ULPs, if that is not `budget`."""

    def __post_init__(self) -> None:
        for budget in (self.budget, self.bfloat16_budget or 0):
            if not 0 <= budget < np.inf:
                raise ValueError(f"{self.name}: the budget must be finite, from 0, not {budget!r}")


INF = np.inf
_LARGE = (1e10, 1e20, INF)
_POSITIVE = (0.0, 1e-20, 0.3, 1.0, 1.7, 5.5, *_LARGE)
_ANY = (*_POSITIVE, *(-x for x in _POSITIVE))
_UNIT = (0.0, 1e-20, 0.3, -0.6, 0.9, 1 - 2.0**-24, -1 + 2.0**-24, 1.0, -1.0)
_PAIRS = tuple(itertools.product((0.0, 0.3, -1.7, 5.5, *_LARGE, *(-x for x in _LARGE)), repeat=2))


def _one_op(
    name: str, budget: int, function: Any, exact: Any, points: Any, sweep: bool = False
) -> UlpCase:
    """It computes bfloat16 in float32, whose ULP is 2**-16 of bfloat16's, and rounds once."""
    return UlpCase(name, budget, function, exact, points, sweep, budget and 0.5 + budget * 2**-16)


def _unary(
    name: str,
    budget: int,
    derivative: Callable[..., Any],
    points: Sequence[float] = _ANY,
    value: Callable[..., Any] | None = None,
) -> UlpCase:
    exact = value or getattr(np, name)
    return _one_op(
        name, budget, getattr(ops, name), lambda x: (exact(x), derivative(x)), points, sweep=True
    )


def _binary(
    name: str, budget: int, derivatives: Callable[..., Any], points: Sequence[Any] = _PAIRS
) -> UlpCase:
    exact = getattr(np, name)
    return _one_op(
        name, budget, getattr(ops, name), lambda a, b: (exact(a, b), *derivatives(a, b)), points
    )


def _integer_power(n: int) -> UlpCase:
    return _one_op(f"power x**{n}", 8, lambda x: x**n, lambda x: (x**n, n * x ** (n - 1)), _ANY)


def _log_of(number: int, like: Array) -> Any:
    return np.log(like.dtype.type(number))


def _erf_derivative(x: Array) -> Array:
    # x^2 needs twice the bits of x, so we split off a high part whose square is exact.
    x = np.clip(x, -40, 40)
    high = x.astype(np.float32).astype(x.dtype)
    gaussian = np.exp(-high * high) * np.exp((high - x) * (high + x))
    return gaussian / np.sqrt(np.arctan(x.dtype.type(1)))


def _erf(x: Array) -> Array:
    """NumPy has no erf. This series has no cancellation, and beyond 6.5 erf is 1 to 19 digits."""
    x = np.clip(x, -6.5, 6.5)
    total, twice_square = np.ones_like(x), 2 * x * x
    for n in range(130, 0, -1):
        total = 1 + total * twice_square / (2 * n + 1)
    return x * total * _erf_derivative(x)


def _larger(a: Array, b: Array) -> tuple[Array, Array]:
    share = np.where(a == b, 0.5, a > b)
    return share, 1 - share


def _zero_at_origin(a: Array, b: Array, *derivatives: Array) -> list[Array]:
    return [np.where((a == 0) & (b == 0), 0, derivative) for derivative in derivatives]


def _hypot_derivatives(a: Array, b: Array) -> list[Array]:
    return _zero_at_origin(a, b, a / np.hypot(a, b), b / np.hypot(a, b))


def _arctan2_derivatives(a: Array, b: Array) -> list[Array]:
    return _zero_at_origin(a, b, b / (a * a + b * b), -a / (a * a + b * b))


def _power_derivatives(a: Array, b: Array) -> tuple[Array, Array]:
    by_base, by_exponent = b * a ** (b - 1), a**b * np.log(a)
    return np.where(b == 0, 0, by_base), np.where((a == 0) & (b >= 0), 0, by_exponent)


def _rosenbrock(x: Any, y: Any) -> Any:
    return (1 - x) ** 2 + 100 * (y - x * x) ** 2


def _exact_rosenbrock(x: Array, y: Array) -> tuple[Array, ...]:
    return _rosenbrock(x, y), -2 * (1 - x) - 400 * x * (y - x * x), 200 * (y - x * x)


def _exact_damped_wave(x: Array) -> tuple[Array, ...]:
    sine, cosine = np.sin(x * x + 1), np.cos(x * x + 1)
    return sine * np.exp(-x), (2 * x * cosine - sine) * np.exp(-x)


def _exact_log_sum(x: Array, y: Array) -> tuple[Array, ...]:
    return np.logaddexp(x, y), 1 / (1 + np.exp(y - x)), 1 / (1 + np.exp(x - y))


ULP_CASES = (
    _unary("negative", 0, lambda x: -1),
    _unary("abs", 0, np.sign),
    *[_unary(name, 0, lambda x: 0) for name in ("sign", "floor", "ceil", "trunc", "round")],
    _binary("maximum", 0, _larger),
    _binary("minimum", 0, lambda a, b: _larger(b, a)),
    _binary("add", 2, lambda a, b: (1, 1)),
    _binary("multiply", 2, lambda a, b: (b, a)),
    _unary("square", 2, lambda x: 2 * x),
    _binary("subtract", 4, lambda a, b: (1, -1)),
    _binary("divide", 4, lambda a, b: (1 / b, -a / b / b)),
    _unary("reciprocal", 4, lambda x: -1 / x**2),
    _unary("sqrt", 4, lambda x: 0.5 / np.sqrt(x), _POSITIVE),
    _binary("remainder", 4, lambda a, b: (1, -np.where(b == 0, np.nan, a // b))),
    _unary(
        "rsqrt", 8, lambda x: -0.5 / (np.abs(x) * np.sqrt(x)), _POSITIVE, lambda x: 1 / np.sqrt(x)
    ),
    _unary("cbrt", 8, lambda x: 1 / (3 * np.cbrt(x) ** 2)),
    _unary("exp", 8, np.exp),
    _unary("exp2", 8, lambda x: np.exp2(x) * _log_of(2, x)),
    _unary("log", 8, lambda x: 1 / x, _POSITIVE),
    _unary("log2", 8, lambda x: 1 / (x * _log_of(2, x)), _POSITIVE),
    _unary("log10", 8, lambda x: 1 / (x * _log_of(10, x)), _POSITIVE),
    _unary("erf", 8, _erf_derivative, value=_erf),
    _unary("arctan", 8, lambda x: 1 / (1 + x * x)),
    _binary("hypot", 8, _hypot_derivatives),
    *map(_integer_power, (2, 3, 7, -2)),
    _unary("expm1", 16, np.exp),
    _unary(
        "elu",
        16,
        lambda x: np.exp(np.minimum(x, 0)),
        value=lambda x: np.where(x > 0, x, np.expm1(x)),
    ),
    _unary("log1p", 16, lambda x: 1 / (1 + x), (*_POSITIVE, *_UNIT)),
    _unary("sin", 16, np.cos),
    _unary("cos", 16, lambda x: -np.sin(x)),
    _unary("tan", 16, lambda x: 1 / np.cos(x) ** 2),
    _unary("arcsin", 16, lambda x: 1 / np.sqrt((1 - x) * (1 + x)), _UNIT),
    _unary("arccos", 16, lambda x: -1 / np.sqrt((1 - x) * (1 + x)), _UNIT),
    _binary("arctan2", 16, _arctan2_derivatives),
    _unary("sinh", 16, np.cosh),
    _unary("cosh", 16, np.sinh),
    _unary("tanh", 16, lambda x: 1 / np.cosh(x) ** 2),
    _unary("arcsinh", 16, lambda x: 1 / np.sqrt(x * x + 1)),
    _unary(
        "arccosh", 16, lambda x: 1 / np.sqrt((x - 1) * (x + 1)), (1, 1 + 2.0**-23, 1.7, *_LARGE)
    ),
    _unary("arctanh", 16, lambda x: 1 / ((1 - x) * (1 + x)), _UNIT),
    _binary(
        "power",
        16,
        _power_derivatives,
        tuple(itertools.product(_POSITIVE, (0.0, 0.3, -0.7, 1.0, 1.7, 5.5, *_LARGE, -INF))),
    ),
    UlpCase(
        "rosenbrock",
        64,
        _rosenbrock,
        _exact_rosenbrock,
        ((-1.2, 1), (0.3, 2.1), (2.5, -0.7)),
        bfloat16_budget=8,
    ),
    UlpCase(
        "damped_wave",
        64,
        lambda x: ops.sin(x * x + 1) * ops.exp(-x),
        _exact_damped_wave,
        (-0.4, 0.1, 1.1, 1.7),
        bfloat16_budget=8,
    ),
    UlpCase(
        "log_sum",
        64,
        lambda x, y: ops.log(ops.exp(x) + ops.exp(y)),
        _exact_log_sum,
        ((0.3, 1.7), (-4.1, 2.2), (20.5, 19.25), (-30, -31.5)),
        bfloat16_budget=8,
    ),
)
