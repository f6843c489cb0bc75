"""Where the first weights come from.

A layer draws them from its `rng`, a NumPy Generator or a seed. Without one they come from a stream
that starts the same in every process, and that `manual_seed` restarts. Only the generator's uniform
fractions are used, since its other distributions round differently from one machine to another.
"""

from __future__ import annotations

from math import pi, prod

import numpy as np

from graph.engines.errors import GraphError
from graph.engines.native.functions import evaluate

Rng = np.random.Generator | int | None
_stream = np.random.default_rng(0)
_BLOCK = 2**14  # of normal draws, which stay in the cache; it is part of what a seed gives


def manual_seed(seed: int) -> None:
    global _stream
    _stream = np.random.default_rng(seed)


def generator(rng: Rng) -> np.random.Generator:
    try:
        return _stream if rng is None else np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise GraphError(f"rng must be a NumPy Generator or a seed from 0, not {rng!r}") from None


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
