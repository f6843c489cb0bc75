"""The spacing of floats: errors in units of it, and points that cover a dtype's range."""

from __future__ import annotations

from typing import Any

import numpy as np
from ml_dtypes import finfo

SWEEP_POINTS = 2**15


def spacing(dtype: Any, at: Any) -> Any:
    """The last place of a float of this dtype and size, in the wider dtype of `at`."""
    info, at = finfo(dtype), np.asarray(at)
    size = np.maximum(np.abs(at), at.dtype.type(info.smallest_normal))
    return np.ldexp(at.dtype.type(info.eps), np.frexp(size)[1] - 1)


def ulps(got: np.ndarray, exact: np.ndarray, scale: Any = None, slack: Any = 0) -> np.ndarray:
    """The error of each element, in the spacing of its dtype at `scale`, by default at `exact`.
    An absolute error of `slack` is not counted.

    Two NaNs match, and so do the two zeros. An infinity matches only an exact value that rounds to
    the same one.
    """
    with np.errstate(all="ignore"):
        rounded = exact.astype(got.dtype)
        unit = spacing(got.dtype, np.asarray(exact if scale is None else scale, exact.dtype))
        distance = np.maximum(np.abs(got.astype(exact.dtype) - exact) - slack, 0)
        error = (distance / unit).astype(np.float64)
    matches = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(np.isfinite(got) & np.isfinite(rounded), error, np.where(matches, 0, np.inf))


def sweep_points(dtype: str, rng: np.random.Generator, count: int = SWEEP_POINTS) -> np.ndarray:
    """Every binade of both signs, subnormals included, and densely where functions turn, saturate,
    overflow and underflow. For a dtype of 16 bits, every value."""
    info = finfo(dtype)
    unsigned = np.dtype(f"u{info.bits // 8}")
    if info.bits == 16:
        return np.arange(2**16).astype(unsigned).view(dtype)
    step = 2**info.bits // count
    patterns = np.arange(count, dtype=unsigned) * step + rng.integers(0, step, count, unsigned)
    reach = 1.01 * (info.nmant - info.minexp)
    dense = [rng.uniform(-edge, edge, count // 4) for edge in (1.5, 6, 30, reach)]
    offsets = 2 ** -rng.uniform(0, info.nmant, count // 16)
    near_one = [sign * (1 + side * offsets) for sign in (1, -1) for side in (1, -1)]
    tiny = info.smallest_normal * offsets
    ends = [info.smallest_subnormal, info.smallest_normal, info.max, -info.max]
    return np.concatenate([patterns.view(dtype), *dense, *near_one, tiny, -tiny, ends], dtype=dtype)
