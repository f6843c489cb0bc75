"""Draws from the counter-based generator. They are new at each call, in evaluation too.

A draw is a function of the builder's seed, the step, the node and the element's index, so a
checkpoint or a replay that repeats it gets the same numbers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply, as_value
from graph.core.op import float_type
from graph.core.registry import Sample, register
from graph.core.value import Literal, Value
from graph.engines.dtypes import FLOAT32, FLOAT64, INT64, is_float, is_narrow, widened
from graph.engines.errors import GraphError
from graph.engines.numpy.kernels.dropout import random_bits
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import as_sizes, check_dtype, check_int, check_nonnegative
from graph.ops.common import broadcast_shapes
from graph.ops.dropout import DRAWS, RandomBits
from graph.ops.exponential import exp, log
from graph.ops.gather import take_along_axis
from graph.ops.host_checks import CheckLargestLogits
from graph.ops.power import sqrt
from graph.ops.samples import POSITIVE
from graph.ops.selection import minimum
from graph.ops.slicing import arange
from graph.ops.trigonometric import sin

__all__ = ["categorical", "normal", "uniform"]

_RECORD: dict[str, Any] = {
    "differs": "The numbers come from a generator of our own.",
    "mixes_rows": "A draw depends on its place in the result.",
}
_PROBES = 64  # in one round of the search for a class


def _fractions(count: int, dtype: np.dtype) -> Value:
    """Uniform in [0, 1). The first 24 bits are the same in each dtype, and float64 has 24 more."""
    if dtype == FLOAT32:
        return apply(RandomBits((count,))).astype(dtype) * (1 / DRAWS)
    bits = apply(RandomBits((2, count))).astype(dtype)
    return (bits[0] + bits[1] * (1 / DRAWS)) * (1 / DRAWS)


class _Noise(Composite):
    """Draws of a standard distribution. The operands are the two parameters that will shift and
    scale them, of which only the shapes and dtypes count here, and then the sizes. For a narrow
    dtype they are given in its compute dtype, so that `_ShiftAndScale` rounds only once."""

    numbers = random = draws = narrow = True
    differentiable = False

    def __init__(self, dtype: Any, has_size: bool) -> None:
        self.dtype = None if dtype is None else check_dtype(dtype, self.name)
        if self.dtype is not None and not is_float(self.dtype):
            raise GraphError(f"{self.name}: it draws floats, so dtype cannot be {self.dtype}")
        self.has_size = has_size

    def infer(self, *operands: Any) -> Spec:
        shape = broadcast_shapes(*[x.shape for x in operands[:2] if isinstance(x, Tensor)])
        size = tuple([check_int(n, "a size") for n in operands[2:]]) if self.has_size else shape
        if broadcast_shapes(shape, size) != size:
            raise GraphError(f"parameters of shape {shape} do not broadcast to the size {size}")
        return Spec(size, widened(self.stored_type(operands)))

    def stored_type(self, operands: Sequence[Any]) -> np.dtype:
        return float_type(*operands[:2]) if self.dtype is None else self.dtype

    def define(self, ctx: Context, *operands: Any) -> Value:
        given = [x.tensor if isinstance(x, Operand) else x for x in operands]
        shape = self.infer(*given).shape
        return self.standard(math.prod(shape), self.stored_type(given)).reshape(shape)

    def standard(self, count: int, dtype: np.dtype) -> Value:
        raise NotImplementedError


class Uniform(_Noise):
    name = "uniform"

    def standard(self, count: int, dtype: np.dtype) -> Value:
        fractions = _fractions(count, widened(dtype))
        if is_narrow(dtype):  # the largest would round to 1
            return minimum(fractions, float(np.nextafter(dtype.type(1), dtype.type(0))))
        return fractions


class Normal(_Noise):
    name = "normal"

    def standard(self, count: int, dtype: np.dtype) -> Value:
        """The Box-Muller transform. Angles within pi / 2 of zero give every value of the sine."""
        bits = apply(RandomBits((count, 2))).astype(widened(dtype))
        radius = sqrt(log((bits[:, 0] + 1) * (1 / DRAWS)) * -2)
        return radius * sin((bits[:, 1] - (DRAWS - 1) / 2) * (math.pi / DRAWS))


class _ShiftAndScale(Composite):
    """Shifts and scales standard draws by the two parameters, which get gradients."""

    numbers = True

    def __init__(self, noise: _Noise) -> None:
        self.noise, self.name = noise, noise.name

    def stored_type(self, operands: Sequence[Any]) -> np.dtype:
        return self.noise.stored_type(operands[1:])

    def infer(self, draws: Tensor, first: Any, second: Any) -> Spec:
        return Spec(draws.shape, draws.dtype if self.noise.dtype is None else self.noise.dtype)

    def define(self, ctx: Context, draws: Operand, first: Any, second: Any) -> Value:
        scale = second - first if isinstance(self.noise, Uniform) else second
        scaled = draws * scale if isinstance(scale, Value) or scale != 1 else draws
        result = scaled + first if isinstance(first, Value) or first != 0 else scaled
        return result.astype(draws.dtype if self.noise.dtype is None else self.noise.dtype)


def _parameter(given: Any, what: str) -> Any:
    """A value, or a Python number as it is, so that arithmetic on two of them is not rounded."""
    value = as_value(given, what.partition(":")[0])
    if not isinstance(value, Literal):
        return value
    if value.number is None or not math.isfinite(value.number):
        raise GraphError(f"{what} must be finite, not {given!r}")
    return float(value.number)


def _draw(kind: type[_Noise], first: Any, second: Any, size: Any, dtype: Any) -> Value:
    sizes = () if size is None else as_sizes(size, f"{kind.name}: size")
    op = kind(dtype, size is not None)
    return apply(_ShiftAndScale(op), apply(op, first, second, *sizes), first, second)


def _first_bits(*shape: int) -> np.ndarray:
    """The bits of the first random node in the first step from seed 0, over 2**24."""
    bits = np.empty(shape, INT64)
    random_bits(bits, np.array([0, 0]), 0)
    return bits / DRAWS


def _first_fractions(shape: Shape, wide: bool) -> np.ndarray:
    high, low = _first_bits(2, *shape)
    return np.asarray(high + wide * low / DRAWS)


def _twin_spec(torch: Any, parameters: tuple[Any, Any], size: Any, dtype: Any) -> tuple[Shape, Any]:
    tensors = [x for x in parameters if torch.is_tensor(x)]
    shape = np.broadcast_shapes(*[x.shape for x in tensors], () if size is None else size)
    return shape, getattr(torch, dtype) if dtype else tensors[0].dtype


def _torch_uniform(torch: Any, low: Any, high: Any, size: Any = None, dtype: Any = None) -> Any:
    shape, kind = _twin_spec(torch, (low, high), size, dtype)
    fractions = torch.from_numpy(_first_fractions(shape, kind == torch.float64))
    return low + (high - low) * fractions.to(kind)


def _torch_normal(torch: Any, loc: Any, scale: Any, size: Any = None, dtype: Any = None) -> Any:
    shape, kind = _twin_spec(torch, (loc, scale), size, dtype)
    radius, angle = torch.from_numpy(_first_bits(*shape, 2)).unbind(-1)
    radius, angle = (-2 * (radius + 1 / DRAWS).log()).sqrt(), math.pi * (angle + 0.5 / DRAWS - 0.5)
    return loc + scale * (radius * angle.sin()).to(kind)


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(-POSITIVE(rng, (3, 1)), POSITIVE(rng, (7,)))
    yield Sample(-POSITIVE(rng, (5,)), 0.5, size=(2, 5))
    yield Sample(-0.1, 0.3, 37, "float64")
    yield Sample(0, 1, (0, 3), dtype="float64")


@register(_samples, _torch_uniform, tolerance="accumulating", **_RECORD)
def uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None, dtype: Any = None) -> Value:
    """Draws from [low, high). The bounds may be values, which broadcast and get gradients. `size`
    may be symbolic, and is by default their shape."""
    low, high = _parameter(low, "uniform: low"), _parameter(high, "uniform: high")
    if not isinstance(low, Value) and not isinstance(high, Value) and low > high:
        raise GraphError(f"uniform: low {low} must be at most high {high}")
    return _draw(Uniform, low, high, size, dtype)


@register(_samples, _torch_normal, tolerance="accumulating", **_RECORD)
def normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = None) -> Value:
    """Draws with mean `loc` and standard deviation `scale`, which may be values that broadcast and
    get gradients. `size` may be symbolic, and is by default their shape."""
    loc, scale = _parameter(loc, "normal: loc"), _parameter(scale, "normal: scale")
    if not isinstance(scale, Value):
        check_nonnegative(scale, "normal: scale")
    return _draw(Normal, loc, scale, size, dtype)


class Categorical(Composite):
    """Inverts the cumulative distribution. A class of no weight leaves the running sum as it was,
    so that no draw can fall on it. Any operand after the logits is the number of samples."""

    name = "categorical"
    floats = (0,)
    numbers = random = draws = True
    differentiable = False

    def infer(self, logits: Any, *samples: Any) -> Spec:
        if logits.shape[-1:] in ((), (0,)):
            raise GraphError(f"logits of shape {logits.shape} have no classes in their last axis")
        counts = [check_int(count, "num_samples") for count in samples]
        return Spec((*logits.shape[:-1], *counts), INT64)

    def define(self, ctx: Context, logits: Operand, *samples: int) -> list[Value]:
        rows, classes, count = math.prod(logits.shape[:-1]), logits.shape[-1], math.prod(samples)
        table = logits.reshape(rows, classes)
        largest = table.max(-1, keepdims=True)
        # In float32 the sums could not tell apart the rare classes of a large vocabulary.
        sums = exp(table - largest).astype(FLOAT64).cumsum(-1)
        targets = _fractions(rows * count, FLOAT64).reshape(rows, count) * sums[:, -1:]
        found = _search(sums, targets, (rows, count, classes))
        return [found.reshape((*logits.shape[:-1], *samples)), apply(CheckLargestLogits(), largest)]


def _search(sums: Value, targets: Value, sizes: tuple[int, int, int]) -> Value:
    """For sorted sums (rows, classes) and targets (rows, count): how many sums are at most each
    target. Each round probes the ends of equal spans, and goes on inside one of them."""
    (rows, count, classes), span, targets = sizes, 1, targets[..., None]
    while span * _PROBES < classes:
        span *= _PROBES
    found = (sums[:, None, span - 1 :: span] <= targets).sum(-1, keepdims=True) * span
    while span := span // _PROBES:
        ends = minimum(found + arange(span - 1, span * _PROBES, span), classes - 1)
        probed = take_along_axis(sums, ends.reshape(rows, count * _PROBES))
        found += (probed.reshape(rows, count, _PROBES) <= targets).sum(-1, keepdims=True) * span
    return found


def _categorical_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 2, 7)))
    yield Sample(np.where(rng.random((2, 71)) < 0.5, -np.inf, rng.normal(size=(2, 71))), 5)
    yield Sample(rng.normal(size=1), num_samples=3)
    yield Sample(rng.normal(size=(0, 3)))


def _torch_categorical(torch: Any, logits: Any, num_samples: int | None = None) -> Any:
    targets = _first_fractions((*logits.shape[:-1], num_samples or 1), wide=True)
    sums = logits.double().softmax(-1).cumsum(-1)
    found = torch.searchsorted(sums, torch.from_numpy(targets), right=True)
    return found if num_samples else found[..., 0]


@register(_categorical_samples, _torch_categorical, **_RECORD)
def categorical(logits: Any, num_samples: Any = None) -> Value:
    """Draws an index into the last axis, with the probabilities `softmax(logits)`. A logit of -inf
    is never drawn. With `num_samples`, a last axis holds that many draws, with replacement."""
    return apply(Categorical(), logits, *([] if num_samples is None else [num_samples]))
