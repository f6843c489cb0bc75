"""Where the first weights come from.

A layer draws them from its `rng`, a NumPy Generator or a seed. Without one they come from a stream
that starts the same in every process, and that `manual_seed` restarts. Only the generator's uniform
fractions are used, since its other distributions round differently from one machine to another.
"""

from __future__ import annotations

from math import pi, prod, sqrt
from typing import Any

import numpy as np

from graph.core.parameter import Parameter
from graph.engines.arrays import check_shape
from graph.engines.dtypes import FLOAT32, widened
from graph.engines.errors import GraphError
from graph.engines.native.functions import evaluate
from graph.ops.arguments import check_int

Rng = np.random.Generator | int | None
_stream = np.random.default_rng(0)
# Normal draws are made in blocks that fit the cache. Another size would change what a seed gives.
_BLOCK = 2**14


def manual_seed(seed: int) -> None:
    global _stream
    _stream = _seeded(seed, "manual_seed: seed")


def generator(rng: Rng) -> np.random.Generator:
    return _stream if rng is None else _seeded(rng, "rng")


def _seeded(seed: Rng, what: str) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise GraphError(
            f"{what} must be a NumPy Generator or a seed from 0, not {seed!r}"
        ) from None


def normal_draws(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Of mean 0 and variance 1, by the Box-Muller transform."""
    count = prod(shape)
    draws = rng.random(count + count % 2, dtype)
    for start in range(0, count, _BLOCK):
        first, second = draws[start : start + _BLOCK].reshape(2, -1)
        radius, angle = np.sqrt(-2 * evaluate("log", 1 - first)), 2 * pi * second
        np.multiply(radius, evaluate("cos", angle), out=first)
        np.multiply(radius, evaluate("sin", angle), out=second)
    return draws[:count].reshape(shape)


class ParameterMaker:
    """The part of `Module` with which layers make their parameters. Subclasses of release 0.1's
    `Layer` call these methods too, so their names stay."""

    __slots__ = ()

    name: str | None
    _dtype: np.dtype = FLOAT32

    def _shape(self, *sizes: int) -> tuple[int, ...]:
        what = f"the weight of {self.name or type(self).__name__}"
        shape = tuple(check_int(size, f"each size of {what}") for size in sizes)
        check_shape(shape, what)
        return shape

    def _parameter(self, field: str, data: np.ndarray, trainable: bool = True) -> Parameter:
        array = data.astype(widened(self._dtype), copy=False).astype(self._dtype, copy=False)
        return self._labelled(field, Parameter(array, None, trainable))

    def _labelled(self, field: str, p: Any) -> Any:
        """Names a parameter or buffer after the layer, if that has a name."""
        p.name, p.short_name = f"{self.name}.{field}" if self.name else "", field
        return p

    def _uniform(
        self, field: str, shape: tuple[int, ...], fan_in: float, rng: np.random.Generator
    ) -> Parameter:
        """Uniform within 1 / sqrt(fan_in) of zero. As in PyTorch, a fan-in of 0 gives zeros."""
        if not fan_in:
            return self._parameter(field, np.zeros(shape))
        data = rng.random(shape, widened(self._dtype))
        data -= 0.5
        data *= 2 / sqrt(fan_in)
        return self._parameter(field, data)
