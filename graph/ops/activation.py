"""Activation functions, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graph.core.leaves import apply, as_value
from graph.core.registry import register
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape
from graph.ops.arguments import check_choice, check_float
from graph.ops.elementwise import Elementwise, unary
from graph.ops.exponential import erf, exp
from graph.ops.samples import NONZERO, fractions, functional, unary_samples
from graph.ops.selection import KEEPS_NAN, clip, gate, keep_nan, where

__all__ = [
    "elu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "logsigmoid",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
]


def _leaky_relu_grad(g: Value, x: Value, slope: Value) -> Value:
    return keep_nan(where(x > 0, g, g * slope), x)


def _elu_grad(g: Value, x: Value, alpha: Value) -> Value:
    # The branch that is not taken must stay finite, or its zero gradient would become NaN.
    return where(x > 0, g, g * (alpha * exp(clip(x, max=0))))


def _hardtanh_grad(g: Value, x: Value, low: Value, high: Value) -> Value:
    return gate(g, (x > low) & (x < high), x)


def _hardswish_grad(g: Value, x: Value) -> Value:
    return gate(where(x < 3, g * ((clip(x, -3, 3) + 1.5) / 3), g), x > -3, x)


def _mish_grad(g: Value, x: Value) -> Value:
    x = clip(x, max=21)  # the slope is 1 from here on, and exp would overflow further out
    e = exp(x)
    n = e * (e + 2)
    return g * ((n + 4 * x * (e * (e + 1) / (n + 2))) / (n + 2))


def _silu_grad(g: Value, x: Value) -> Value:
    return g * (sigmoid(x) * (1 + x * sigmoid(-x)))


def _softplus_grad(g: Value, x: Value, beta: Value, limit: Value) -> Value:
    return g * where(x * beta > limit, 1, sigmoid(x * beta))


def _gelu_grad(g: Value, x: Value) -> Value:
    cdf, pdf = (1 + erf(x / math.sqrt(2))) / 2, exp(x * x / -2) / math.sqrt(2 * math.pi)
    return g * (cdf + x * pdf)


def _gelu_tanh_grad(g: Value, x: Value) -> Value:
    """This form is x * sigmoid(u). Its slope is flat beyond the clip, where x^3 could overflow."""
    x, linear, cubic = clip(x, -30, 30), math.sqrt(8 / math.pi), 0.044715
    u, du = linear * x * (1 + cubic * x * x), linear * (1 + 3 * cubic * x * x)
    return g * (sigmoid(u) * (1 + x * sigmoid(-u) * du))


relu = unary(
    Elementwise("relu", x=("relu_grad(g, y)", lambda g, y: gate(g, y > 0, y))),
    doc="`max(x, 0)`.",
    differs=KEEPS_NAN,
)
sigmoid = unary(
    Elementwise("sigmoid", x=("sigmoid_grad(g, y)", lambda g, y: g * (y * (1 - y)))),
    doc="`1 / (1 + exp(-x))`.",
)
silu = unary(
    Elementwise("silu", x=("silu_grad(g, x)", _silu_grad)),
    doc="`x * sigmoid(x)`.",
    twin=functional("silu"),
)

_LEAKY_RELU = Elementwise(
    "leaky_relu", x=("leaky_relu_grad(g, x, slope)", _leaky_relu_grad), slope=None
)
_SOFTPLUS = Elementwise(
    "softplus", x=("softplus_grad(g, x, beta, limit)", _softplus_grad), beta=None, limit=None
)
_GELUS = {
    "none": Elementwise("gelu", x=("gelu_grad(g, x)", _gelu_grad)),
    "tanh": Elementwise("gelu", "gelu_tanh(x)", x=("gelu_tanh_grad(g, x)", _gelu_tanh_grad)),
}


@register(
    unary_samples(NONZERO, {"negative_slope": 0.25}), functional("leaky_relu"), differs=KEEPS_NAN
)
def leaky_relu(x: Any, negative_slope: float = 0.01) -> Value:
    """`x` where it is positive, else `x * negative_slope`."""
    return apply(_LEAKY_RELU, x, check_float(negative_slope, "leaky_relu: negative_slope"))


@register(unary_samples(NONZERO, {"beta": 2.5}, {"threshold": 0.0}), functional("softplus"))
def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """`log(1 + exp(beta * x)) / beta`, and plain `x` where `beta * x` is above the threshold."""
    beta = check_float(beta, "softplus: beta")
    return apply(_SOFTPLUS, x, beta, check_float(threshold, "softplus: threshold"))


@register(unary_samples(NONZERO, {"approximate": "tanh"}), functional("gelu"))
def gelu(x: Any, approximate: str = "none") -> Value:
    """`x` times the normal distribution function of `x`, or with "tanh" its faster form."""
    return apply(_GELUS[check_choice(approximate, _GELUS, "gelu: approximate")], x)


_ELU = Elementwise("elu", x=("elu_grad(g, x, alpha)", _elu_grad), alpha=None)
_SELU = Elementwise(
    "selu",
    "scaled_elu(x, alpha, scale)",
    x=("scaled_elu_grad(g, x, alpha, scale)", lambda g, x, a, scale: _elu_grad(g * scale, x, a)),
    alpha=None,
    scale=None,
)
_HARDTANH = Elementwise(
    "hardtanh",
    "clip(x, low, high)",
    x=("hardtanh_grad(g, x, low, high)", _hardtanh_grad),
    low=None,
    high=None,
)


def _across_kinks(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """From -9 to 9, and never near a whole number."""
    return np.asarray(fractions(0.1, 0.9)(rng, shape) + 6 * rng.integers(-1, 2, shape))


@register(unary_samples(NONZERO, {"alpha": 0.25}), functional("elu"))
def elu(x: Any, alpha: float = 1.0) -> Value:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return apply(_ELU, x, check_float(alpha, "elu: alpha"))


@register(unary_samples(), functional("selu"))
def selu(x: Any) -> Value:
    """ELU, scaled so that a normal input keeps its mean and variance."""
    return apply(_SELU, x, 1.6732632423543772, 1.0507009873554805)


mish = unary(
    Elementwise("mish", x=("mish_grad(g, x)", _mish_grad)),
    doc="`x * tanh(softplus(x))`.",
    twin=functional("mish"),
)


@register(unary_samples(), functional("logsigmoid"))
def logsigmoid(x: Any) -> Value:
    """`log(sigmoid(x))`, without overflow."""
    return softplus(as_value(x, "logsigmoid"), -1.0, math.inf)


@register(
    unary_samples(_across_kinks, {"min_val": -2.0, "max_val": 4.0}),
    functional("hardtanh"),
    differs=KEEPS_NAN,
)
def hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    """`clip`, but with no gradient at the bounds."""
    low, high = check_float(min_val, "hardtanh: min_val"), check_float(max_val, "hardtanh: max_val")
    if not low <= high:
        raise GraphError(f"hardtanh: min_val {min_val} must be at most max_val {max_val}")
    return apply(_HARDTANH, x, low, high)


@register(unary_samples(_across_kinks), functional("relu6"), differs=KEEPS_NAN)
def relu6(x: Any) -> Value:
    """`hardtanh(x, 0, 6)`."""
    return hardtanh(as_value(x, "relu6"), 0, 6)


hardsigmoid = unary(
    Elementwise(
        "hardsigmoid", x=("hardsigmoid_grad(g, x)", lambda g, x: gate(g / 6, abs(x) < 3, x))
    ),
    _across_kinks,
    "`relu6(x + 3) / 6`.",
    # The gradient of PyTorch's own hardsigmoid rounds 1/6 to float32, even in float64.
    twin=lambda torch, x: torch.nn.functional.relu6(x + 3) / 6,
    differs=KEEPS_NAN,
)
hardswish = unary(
    Elementwise("hardswish", x=("hardswish_grad(g, x)", _hardswish_grad)),
    _across_kinks,
    "`x * hardsigmoid(x)`.",
    twin=functional("hardswish"),
    differs=KEEPS_NAN,
)
