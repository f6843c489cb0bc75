"""Every formula of the C header again, from NumPy's own functions.

The reference evaluates them in float64 and rounds once, so most can be the textbook expression.
"""

import math
from collections import ChainMap
from collections.abc import Callable
from typing import Any

import numpy as np

from graph.engines import _kernels
from graph.engines.dtypes import bfloat16

Array = np.ndarray


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return np.vectorize(function, otypes=[np.float64])


_erf, _erfc = _from_math(math.erf), _from_math(math.erfc)


def _gate(g: Array, is_open: Array, *operands: Array) -> Array:
    """`g` where open, else zero; but NaN wherever `g` or an operand is."""
    result = np.where(is_open | np.isnan(g), g, 0)
    for operand in operands:
        result = np.where(np.isnan(operand), np.nan, result)
    return result


def _power_grad_a(g: Array, a: Array, b: Array) -> Array:
    # Where b - 1 rounds, a large logarithm of a would magnify the error.
    rounds = ((b - 1) + 1 != b) & (a != 0) & np.isfinite(a)
    lowered = np.where(rounds, a**b / a, a ** (b - 1))
    return np.where(b == 0, _gate(g, b != 0), g * (b * lowered))


def _power_grad_b(g: Array, a: Array, b: Array, y: Array) -> Array:
    flat = (a == 0) & (b >= 0)
    return np.where(flat, _gate(g, ~flat), g * (y * np.log(a)))


def _over_squares(x: Array, a: Array, b: Array) -> Array:
    h = np.hypot(a, b)
    return np.where(h == 0, 0, x / h / h)


def _sigmoid(x: Array) -> Array:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def _softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


def _gaussian(x: Array, rate: float) -> Array:
    """exp(-rate x^2), with x split so that the large part of its square is exact."""
    x = np.clip(x, -50, 50)
    high = x.astype(np.float32).astype(np.float64)
    return np.exp(-rate * high * high) * np.exp(-rate * (x - high) * (x + high))


def _normal_cdf(x: Array) -> Array:
    return _erfc(-x / math.sqrt(2)) / 2


def _gelu_logit(x: Array) -> Array:
    """(1 + tanh(u)) / 2 is sigmoid(2 u), and this is 2 u."""
    return math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)


def _gelu_tanh_grad(g: Array, x: Array) -> Array:
    u = _gelu_logit(x)
    du = math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * np.clip(x, -100, 100) ** 2)
    return g * (_sigmoid(u) + x * _sigmoid(u) * _sigmoid(-u) * du)


def _mish_grad(g: Array, x: Array) -> Array:
    y = _softplus(x)
    return g * (np.tanh(y) + np.where(x < np.inf, x * _sigmoid(x) / np.cosh(y) ** 2, 0))


def _huber(x: Array, t: Array, width: Array) -> Array:
    slope = np.clip(x - t, -width, width)
    return slope * (x - t - slope / 2)


def _integer_power(a: Array, b: Array) -> Array:
    reciprocal = np.where(np.abs(a) == 1, a ** (b & 1), 0)
    return np.where(b < 0, reciprocal, a ** np.maximum(b, 0))


_UFUNCS = """add subtract multiply divide negative abs square reciprocal maximum minimum where
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor
    logical_not sqrt cbrt power hypot remainder exp exp2 expm1 log log2 log10 log1p sin cos tan
    arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh sign floor ceil trunc round
    floor_divide isnan isinf isfinite"""

FORMULAS: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in _UFUNCS.split()} | {
    "divide_grad_b": lambda g, b, y: -g * (y / b),
    "round_to_bfloat16": lambda x: x.astype(np.float32).astype(bfloat16()).astype(np.float64),
    "abs_grad": lambda g, x: g * np.sign(x),
    "square_grad": lambda g, x: g * (2 * x),
    "cube": lambda x: x**3,
    "cube_grad": lambda g, x: g * (3 * x**2),
    "squared_error": lambda a, b: (a - b) ** 2,
    "squared_error_grad": lambda g, a, b: g * (2 * (a - b)),
    "reciprocal_grad": lambda g, y: -g * y**2,
    "maximum_grad": lambda g, a, b: _gate(np.where(a == b, g / 2, g), a >= b, a, b),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "clip_grad": lambda g, x, low, high: _gate(g, (low <= x) & (x <= high), x),
    "clip_grad_low": lambda g, x, low, high: _gate(g, (x < low) & (low < high), x),
    "clip_grad_high": lambda g, x, low, high: _gate(g, (x > high) | (low > high), x),
    "relu": lambda x: np.maximum(x, 0),
    "relu_grad": lambda g, y: _gate(g, y > 0, y),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "leaky_relu_grad": lambda g, x, slope: np.select([x > 0, x <= 0], [g, g * slope], np.nan),
    "hardtanh_grad": lambda g, x, low, high: _gate(g, (low < x) & (x < high), x),
    "abs_gate": lambda g, x: g * np.select([x > 0, x < 0], [1, -1], 0),
    "maximum_gate": lambda g, a, b: np.where(a < b, 0, np.where(a == b, g / 2, g)),
    "clip_gate": lambda g, x, low, high: np.where((low <= x) & (x <= high), g, 0),
    "leaky_relu_gate": lambda g, x, slope: np.where(x > 0, g, g * slope),
    "hardtanh_gate": lambda g, x, low, high: np.where((low < x) & (x < high), g, 0),
    "tanh_grad_from_y": lambda g, y: g * ((1 - y) * (1 + y)),
    "sqrt_grad": lambda g, y: g / (2 * y),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rsqrt_grad": lambda g, y: g * (-0.5 * y * y**2),
    "cbrt_grad": lambda g, x, y: g * (np.where(x == y, 1 / y**2, y / x) / 3),
    "power_grad_a": _power_grad_a,
    "power_grad_b": _power_grad_b,
    "hypot_grad": lambda g, x, y: g * np.where(y == 0, x, x / y),
    "remainder_grad_b": lambda g, a, b: -g * np.where(b == 0, np.nan, a // b),
    "exp_grad": np.multiply,
    "exp2_grad": lambda g, y: g * (y * math.log(2)),
    "expm1_grad": lambda g, x: g * np.exp(x),
    "log2_grad": lambda g, x: g * (1 / math.log(2) / x),
    "log10_grad": lambda g, x: g * (1 / math.log(10) / x),
    "log1p_grad": lambda g, x: g / (1 + x),
    "erf": _erf,
    "erf_grad": lambda g, x: g * (2 / math.sqrt(math.pi) * _gaussian(x, 1)),
    "sin_grad": lambda g, x: g * np.cos(x),
    "cos_grad": lambda g, x: -g * np.sin(x),
    "tan_grad": lambda g, y: g * (1 + y**2),
    "arcsin_grad": lambda g, x: g / np.sqrt((1 - x) * (1 + x)),
    "arccos_grad": lambda g, x: -g / np.sqrt((1 - x) * (1 + x)),
    "arctan_grad": lambda g, x: g / np.hypot(x, 1) / np.hypot(x, 1),
    "arctan2_grad_a": lambda g, a, b: g * _over_squares(b, a, b),
    "arctan2_grad_b": lambda g, a, b: g * _over_squares(-a, a, b),
    "sinh_grad": lambda g, x: g * np.cosh(x),
    "cosh_grad": lambda g, x: g * np.sinh(x),
    "tanh_grad": lambda g, x: g * (1 / np.cosh(x)) ** 2,
    "arcsinh_grad": lambda g, x: g / np.hypot(x, 1),
    "arccosh_grad": lambda g, x: g / np.where(x * x < np.inf, np.sqrt((x - 1) * (x + 1)), abs(x)),
    "arctanh_grad": lambda g, x: g / ((1 - x) * (1 + x)),
    "sigmoid": _sigmoid,
    "sigmoid_grad": lambda g, y: g * (y * (1 - y)),
    "silu": lambda x: x * _sigmoid(x),
    "silu_grad": lambda g, x: g * (_sigmoid(x) * (1 + x * _sigmoid(-x))),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "elu_grad": lambda g, x, alpha: g * np.where(x > 0, 1, alpha * np.exp(x)),
    "softplus": lambda x, beta, limit: np.where(x * beta > limit, x, _softplus(x * beta) / beta),
    "softplus_grad": lambda g, x, beta, limit: (
        g * np.where(x * beta > limit, 1, _sigmoid(x * beta))
    ),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_grad": lambda g, x: g * (_normal_cdf(x) + x * _gaussian(x, 0.5) / math.sqrt(2 * math.pi)),
    "gelu_tanh": lambda x: x * _sigmoid(_gelu_logit(x)),
    "gelu_tanh_grad": _gelu_tanh_grad,
    "scaled_elu": lambda x, alpha, scale: scale * FORMULAS["elu"](x, alpha),
    "scaled_elu_grad": lambda g, x, alpha, scale: FORMULAS["elu_grad"](g * scale, x, alpha),
    "mish": lambda x: x * np.tanh(_softplus(x)),
    "mish_grad": _mish_grad,
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hardsigmoid_grad": lambda g, x: _gate(g / 6, np.abs(x) < 3, x),
    "hardswish": lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    "hardswish_grad": lambda g, x: _gate(
        np.where(x < 3, g * (np.clip(x, -3, 3) + 1.5) / 3, g), x > -3, x
    ),
    "huber": _huber,
    "huber_grad": lambda g, x, t, width: g * np.clip(x - t, -width, width),
    "smooth_l1": lambda x, t, width: _huber(x, t, width) / width,
    "smooth_l1_grad": lambda g, x, t, width: g * (np.clip(x - t, -width, width) / width),
    "logistic_loss": lambda x, t, w: (1 - t) * _softplus(x) + w * t * _softplus(-x),
    "logistic_loss_grad": lambda g, x, t, w: g * ((1 - t) * _sigmoid(x) - w * t * _sigmoid(-x)),
    "logistic_loss_grad_t": lambda g, x, w: g * ((w - 1) * _softplus(-x) - x),
    "logistic_loss_grad_w": lambda g, x, t: g * (t * _softplus(-x)),
}

# Before version 2.1, NumPy's floor, ceil and trunc pass an integer through a float.
INTEGER_FORMULAS = ChainMap[str, Callable[..., Any]](
    {"power": _integer_power} | dict.fromkeys(("floor", "ceil", "trunc"), np.copy), FORMULAS
)


def numpy_formulas(**forms: Callable[..., Any]) -> None:
    """Gives formulas of formulas.h their NumPy form, from the file of the op that brings them. Each
    takes float64 arrays, in the order of the formula's arguments."""
    for name in forms:
        if name not in _kernels.FORMULAS:
            raise ValueError(f"formulas.h has no formula {name}: add it there, and build again")
        if name in FORMULAS:
            raise ValueError(f"the formula {name} has a NumPy form already")
    FORMULAS.update(forms)
