"""Counter-based dropout: every engine keeps the same elements."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np


def _mix64(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _draws(shape: tuple[int, ...], key: np.ndarray, stream: int) -> np.ndarray:
    """24 random bits for each element."""
    seed, counter = key.tolist()
    key_high, key_low = divmod(_mix64(_mix64(_mix64(seed) + counter) + stream), 2**32)
    index = np.arange(prod(shape))
    x = index.astype(np.uint32) + key_low
    x = (x ^ x >> 17) * 0xED5AD4BB
    x += (index >> 32).astype(np.uint32) * 0x9E3779B9 + key_high
    x = (x ^ x >> 11) * 0xAC4C1B51
    x = (x ^ x >> 15) * 0x31848BAB
    return (x >> 8).reshape(shape)


def factors(shape: tuple[int, ...], key: np.ndarray, p: float, stream: int) -> np.ndarray:
    """1 / (1 - p) for each element that is kept, and 0 for the others."""
    kept = _draws(shape, key, stream) >= int(p * 2**24 + 0.5)
    return np.asarray(kept * (1 / (1 - p) if p < 1 else 0.0))


def random_bits(
    outs: Sequence[np.ndarray], ins: Sequence[np.ndarray], params: Sequence[Any]
) -> None:
    outs[0][...] = _draws(outs[0].shape, ins[0], params[0])


def dropout(outs: Sequence[np.ndarray], ins: Sequence[np.ndarray], params: Sequence[Any]) -> None:
    x, key = ins
    outs[0][...] = x * factors(x.shape, key, *params).astype(x.dtype)


KERNELS = {"dropout": dropout, "random_bits": random_bits}
