"""Counter-based random bits, and dropout from them. Every engine draws the same bits."""

from math import prod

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


def random_bits(out: np.ndarray, key: np.ndarray, stream: int) -> None:
    out[...] = _draws(out.shape, key, stream)


def dropout(y: np.ndarray, x: np.ndarray, key: np.ndarray, p: float, stream: int) -> None:
    y[...] = x * factors(x.shape, key, p, stream).astype(x.dtype)


KERNELS = [random_bits, dropout]
