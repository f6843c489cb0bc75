"""Draws from the graph's own generator. No rule takes a `generator`, so such a call falls back."""

from __future__ import annotations

import math
from typing import Any

import torch

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.engines.dtypes import FLOAT32, FLOAT64, INT64, widened
from graph.engines.native.functions import evaluate_number
from graph.torch.errors import Unsupported
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.lower.lowering import Lowering
from graph.torch.lower.operands import cast, known
from graph.torch.lower.table import rule
from graph.torch.rules.creation import replacing
from graph.torch.rules.indexing import bisect, require
from graph.torch.rules.views import reshaped
from graph.torch.trace.stand_ins import stand_in

_SELU_FLOOR = -1.7580993408473766  # what SELU gives for -inf, and alpha dropout for what it drops


def _fractions(shape: Any, dtype: Any = FLOAT32) -> Value:
    """Uniform in [0, 1), in steps of 2**-24, or of 2**-48 in float64."""
    return ops.uniform(size=(*shape,), dtype=dtype)


def exponentials(shape: Any, dtype: Any) -> Value:
    """Draws with a mean of 1. They are never zero, since Gumbel noise is their logarithm."""
    return -ops.log1p(-ops.maximum(_fractions(shape, dtype), math.ldexp(0.5, -6 * dtype.itemsize)))


def _float_type(result: Var) -> Any:
    return FLOAT64 if result.dtype == torch.float64 else FLOAT32


def _uniform(low: float, high: float, result: Var) -> Value:
    """In [low, high). As in PyTorch, a draw that bfloat16 rounds to `high` becomes `low`."""
    x = cast(ops.uniform(low, high, result.shape, _float_type(result)), result.dtype)
    return ops.where(x == high, low, x) if result.dtype == torch.bfloat16 else x


@rule(aten.dropout, aten.dropout_)
def dropout(x: Operand, p: float, train: bool) -> Value:
    return ops.dropout(x, p) if train and p else x


@stand_in(aten.dropout)
def _dropout_like_eager(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Eager PyTorch returns the tensor itself if it drops nothing, which a later write shows."""
    return x if 0 <= p <= 1 and not (train and p) else aten.dropout.default(x, p, train)


@rule(aten.native_dropout)
def native_dropout(x: Operand, p: float, train: bool | None) -> tuple[Value, Value]:
    factors = dropout(known(ops.ones(x.shape, x.dtype)), p, train is not False)
    return x * factors, factors != 0


def _channels(x: Operand) -> tuple[int, ...]:
    return (*x.shape[:2], *[1] * (x.ndim - 2))


@rule(aten.feature_dropout, aten.feature_dropout_)
def feature_dropout(x: Operand, p: float, train: bool) -> Value:
    return x * ops.dropout(ops.ones(_channels(x), x.dtype), p) if train and p else x


@rule(aten.alpha_dropout, aten.alpha_dropout_)
def alpha_dropout(x: Operand, p: float, train: bool, shape: Any = None) -> Value:
    """It keeps a mean of 0 and a variance of 1. `shape` is that of the mask."""
    if not (train and p):
        return x
    if p == 1:
        return x * 0
    kept = ops.where(_fractions(shape or x.shape) >= p, x, _SELU_FLOOR)
    return (kept - p * _SELU_FLOOR) * math.sqrt(1 / ((1 - p) * (1 + p * _SELU_FLOOR * _SELU_FLOOR)))


@rule(aten.feature_alpha_dropout, aten.feature_alpha_dropout_)
def feature_alpha_dropout(x: Operand, p: float, train: bool) -> Value:
    return alpha_dropout(x, p, train, _channels(x))


@rule(aten.rrelu, aten.rrelu_)
def rrelu(x: Operand, lower: float, upper: float, training: bool) -> Value:
    if not training:
        return ops.leaky_relu(x, (lower + upper) / 2)
    return ops.where(x > 0, x, x * ops.uniform(lower, upper, x.shape, widened(x.dtype)))


@rule(aten.rand, aten.rand_like)
def rand(_: Any, result: Var) -> Value:
    return _uniform(0.0, 1.0, result)


@rule(aten.uniform)
def uniform(x: Operand, from_: float, to: float, result: Var) -> Value:
    return replacing([x], _uniform(from_, to, result), result)


@rule(aten.randn, aten.randn_like)
def randn(_: Any, result: Var) -> Value:
    return ops.normal(size=result.shape, dtype=_float_type(result))


@rule(aten.normal, scalars=("mean", "std"))
def normal(mean: Any, std: Any, result: Var, lowering: Lowering, size: Any = None) -> Value:
    """In PyTorch its gradients are zero. `rsample` scales the noise itself."""
    if isinstance(std, Operand):
        require(lowering, std >= 0, RuntimeError, "needs every std to be at least 0")
    drawn = ops.normal(mean, std, result.shape, _float_type(result))
    return replacing([it for it in (mean, std) if isinstance(it, Operand)], drawn, result)


@rule(aten.normal_functional, scalars=("mean", "std"))
def normal_like(x: Operand, mean: Any, std: Any, result: Var, lowering: Lowering) -> Value:
    return replacing([x], normal(mean, std, result, lowering), result)


@rule(aten.log_normal)
def log_normal(x: Operand, mean: float, std: float, result: Var) -> Value:
    return replacing([x], ops.exp(ops.normal(mean, std, x.shape, _float_type(result))), result)


@rule(aten.exponential)
def exponential(x: Operand, lambd: float, result: Var) -> Value:
    return replacing([x], exponentials(x.shape, _float_type(result)) / lambd, result)


@rule(aten.cauchy)
def cauchy(x: Operand, median: float, sigma: float, result: Var) -> Value:
    angle = ops.uniform(-math.pi / 2, math.pi / 2, x.shape, FLOAT64)
    return replacing([x], ops.tan(angle) * sigma + median, result)


@rule(aten.geometric)
def geometric(x: Operand, p: float, result: Var) -> Value:
    rate = -evaluate_number("log1p", -p)
    return replacing([x], ops.ceil(exponentials(x.shape, FLOAT64) / rate), result)


@rule(aten.bernoulli, scalars=("p",))
def bernoulli(x: Operand, result: Var, lowering: Lowering, p: Any = None) -> Value:
    p = x if p is None else p
    if isinstance(p, Operand) or not 0 <= p <= 1:
        require(lowering, (known(p) >= 0) & (known(p) <= 1), RuntimeError, "needs 0 <= p <= 1")
    return replacing([x], _fractions(result.shape, _float_type(result)) < p, result)


def _integers(low: int, high: int, shape: Any) -> Value:
    """Uniform in [low, high)."""
    count = high - low
    if not 0 < count <= 2**63:
        raise Unsupported(f"it cannot draw from {count} numbers")
    if count <= 2**32:
        return (_fractions(shape, FLOAT64) * count).astype(INT64) + low
    bits = _integers(0, 2**31, shape) * 2**32 + _integers(0, 2**32, shape)
    return (bits if count == 2**63 else bits % count) + low


@rule(aten.randint.default, aten.randint.generator)
def randint(high: int, size: list[int], result: Var) -> Value:
    return _integers(0, high, size)


@rule(aten.randint.low, aten.randint.low_generator)
def randint_from(low: int, high: int, size: list[int], result: Var) -> Value:
    return _integers(low, high, size)


@rule(aten.randint_like)
def randint_like(x: Operand, high: int, result: Var, low: int = 0) -> Value:
    if isinstance(high, Operand):
        raise Unsupported("its bound is a tensor")
    return _integers(low, high, x.shape)


@rule(aten.random)
def random(x: Operand, result: Var, from_: int = 0, to: int | None = None) -> Value:
    """With no end, it goes up to the last of the whole numbers that the dtype holds in a row."""
    if to is None and result.dtype.is_floating_point:
        to = int(2 / torch.finfo(result.dtype).eps) + 1
    elif to is None:
        to = 2 if result.dtype == torch.bool else torch.iinfo(result.dtype).max + 1
    return replacing([x], _integers(from_, to, x.shape), result)


@rule(aten.randperm)
def randperm(n: int, result: Var) -> Value:
    return ops.argsort(_fractions((n,), FLOAT64))


@rule(aten.multinomial)
def multinomial(
    x: Operand, num_samples: int, replacement: bool, result: Var, lowering: Lowering
) -> Value:
    weights = cast(reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1])), FLOAT64)
    valid = (weights >= 0) & (weights < math.inf) & (weights.sum(-1, keepdims=True) > 0)
    fault = "needs probabilities that are finite, are not negative, and are not all zero"
    require(lowering, valid, RuntimeError, fault)
    if replacement and num_samples > 1:
        sums = known(weights.cumsum(-1))
        targets = _fractions((weights.shape[0], num_samples), FLOAT64) * sums[:, -1:]
        return reshaped(bisect(sums, known(targets), True), result.shape)
    # Each class waits for an exponential time, at a rate of its weight. The first to end are drawn.
    speeds = weights / exponentials(weights.shape, FLOAT64)
    drawn = speeds.argmax(-1) if num_samples == 1 else ops.topk(speeds, num_samples)[1]
    return reshaped(drawn, result.shape)
