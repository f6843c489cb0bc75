"""Gamma draws, which the Beta, Dirichlet, chi-squared and Student's t distributions are made of."""

from __future__ import annotations

from functools import cache
from math import pi
from typing import Any

import numpy as np
import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.dtypes import FLOAT64
from graph.engines.native.functions import evaluate, evaluate_number
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.operands import cast, known
from graph.torch.lower.table import rule
from graph.torch.rules.builtins import overwrite
from graph.torch.rules.random import exponentials
from graph.torch.trace.stand_ins import stand_in

_TRIES = 8  # over 95% of proposals are accepted, so all of these fail less than once in 10**10
_POINTS = 48  # of the quadrature for the gradient
_REACH = 25.0  # it ends where the density has fallen by exp of this
_LOG_TINY = evaluate_number("log", np.finfo(np.float64).tiny.item())


def _log_gammas(alpha: Operand) -> Value:
    """The logarithms of draws, by Marsaglia and Tsang's method for a shape of alpha + 1. A power
    of a uniform number then brings that down to alpha."""
    d, shape = alpha + 2 / 3, (_TRIES, *alpha.shape)
    z = ops.normal(size=shape, dtype=FLOAT64)
    v = (1 + z * ops.rsqrt(9 * d)) ** 3
    log_v = ops.log(v)
    accepted = -exponentials(shape, FLOAT64) < z * z / 2 + d * (1 - v + log_v)
    first = ops.take_along_axis(ops.where(accepted, log_v, 0), accepted.argmax(0)[None], 0)[0]
    return ops.log(d) + first - exponentials(alpha.shape, FLOAT64) / alpha


def _digamma(x: Value) -> Value:
    """Of positive numbers: six steps of the recurrence, and then the asymptotic series."""
    y = 1 / (x + 6)
    series = -ops.log(y) - y / 2 - y * y * (1 / 12 - y * y * (1 / 120 - y * y / 252))
    return series - (1 / (x[..., None] + np.arange(6.0))).sum(-1)


@cache
def _gauss_legendre(n: int) -> tuple[np.ndarray, np.ndarray]:
    """The points and weights, by Newton's method on the Legendre polynomial."""
    x = -evaluate("cos", pi * (np.arange(n) + 0.75) / (n + 0.5))
    for _ in range(5):
        before, value = np.ones(n), x
        for k in range(1, n):
            before, value = value, ((2 * k + 1) * x * value - k * before) / (k + 1)
        slope = n * (before - x * value) / (1 - x * x)
        x = x - value / slope
    return x, 2 / ((1 - x * x) * slope * slope)


def _slope(alpha: Value, log_x: Value) -> Value:
    """How a draw x moves with alpha at a fixed quantile. It is the integral, over the nearer tail,
    of (log t - digamma(alpha)) * density(t) / density(x), taken in s = log(t / x)."""
    x = ops.exp(log_x)
    below = _REACH / alpha + ops.sqrt(2 * _REACH / alpha)
    above = ops.log1p(_REACH / x + ops.sqrt(2 * _REACH / x))
    steep = _REACH / abs(x - alpha)
    end = ops.where(x < alpha, -ops.minimum(below, steep), ops.minimum(above, steep))
    points, weights = _gauss_legendre(_POINTS)
    s = end[..., None] * ((points + 1) / 2)
    density = ops.exp(alpha[..., None] * s - x[..., None] * ops.expm1(s))
    terms = ((log_x - _digamma(alpha))[..., None] + s) * density * (weights / 2)
    return x * end * terms.sum(-1)


@rule(aten._standard_gamma)
def standard_gamma(alpha: Operand, result: Var) -> Value:
    fixed = cast(ops.stop_gradient(alpha), FLOAT64)
    log_x = known(ops.maximum(_log_gammas(fixed), _LOG_TINY))
    x = known(ops.maximum(ops.exp(log_x), torch.finfo(result.dtype).tiny))
    return overwrite(known(alpha * _slope(fixed, log_x)), x) if result.requires_grad else x


@rule(aten._sample_dirichlet)
def sample_dirichlet(alpha: Operand, result: Var) -> Value:
    limits = torch.finfo(result.dtype)
    shares = ops.softmax(_log_gammas(cast(ops.stop_gradient(alpha), FLOAT64)))
    return ops.clip(shares, limits.tiny, 1 - limits.eps / 2)


@stand_in(aten._sample_dirichlet.default, aten._dirichlet_grad.default, aten.binomial.default)
def _one_for_each(*args: Any) -> torch.Tensor:
    """PyTorch has no shape rules for these."""
    tensors = [it for it in args if isinstance(it, torch.Tensor)]
    return tensors[0].new_empty(torch.broadcast_shapes(*[it.shape for it in tensors]))
