"""Checks of the arguments that are not operands. `what` names the argument in the error."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Collection
from math import inf
from typing import Any

import numpy as np

from graph.engines.arrays import as_dtype, held_as
from graph.engines.dtypes import BOOL, is_float, is_narrow
from graph.engines.errors import GraphError

REDUCTIONS = ("none", "sum", "mean")
_LIMIT = 2**31  # so that no product of an argument and a size overflows in a kernel


def check_int(given: Any, what: str) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise GraphError(f"{what} must be a whole number, not {given!r}") from None


def _is_narrow_scalar(given: Any) -> bool:
    return isinstance(given, np.generic) and is_narrow(given.dtype)


def check_float(given: Any, what: str) -> float:
    # ml_dtypes does not register its scalars as `Real`, as NumPy does its own.
    if not (isinstance(given, numbers.Real) or _is_narrow_scalar(given)):
        raise GraphError(f"{what} must be a number, not {given!r}")
    return float(given)


def check_nonnegative(given: Any, what: str, most: float = inf) -> float:
    """A finite real number, from 0 to `most`."""
    if not 0 <= check_float(given, what) <= most or given == inf:
        bound = "finite" if most == inf else f"at most {most}"
        raise GraphError(f"{what} must be a number, at least 0 and {bound}, not {given!r}")
    return float(given)


def check_bool(given: Any, what: str) -> bool:
    """Stricter than `bool`, so that a dtype or a mask in the wrong position is not read as true."""
    if not isinstance(given, int | np.bool_ | np.integer):
        raise GraphError(f"{what} must be True or False, not {given!r}")
    return bool(given)


def check_choice(given: Any, choices: Collection[str], what: str) -> str:
    if not isinstance(given, str) or given not in choices:
        raise GraphError(f"{what} is one of {', '.join(map(repr, choices))}, not {given!r}")
    return given


def check_count(given: Any, what: str, least: int = 1) -> int:
    if not least <= (count := check_int(given, what)) < _LIMIT:
        raise GraphError(f"{what} must be at least {least} and below 2**31, not {given!r}")
    return count


def per_axis(given: Any, axes: int, what: str) -> tuple[Any, ...]:
    """An argument for each of the spatial axes, which may be given once for all."""
    parts = tuple(given) if isinstance(given, tuple | list) else (given,)
    if len(parts) not in (1, axes):
        others = {1: "", 2: " or two"}.get(axes, f" or {axes}")
        raise GraphError(f"{what} must be one number{others}, not {given!r}")
    return parts * (axes // len(parts))


def check_sizes(given: Any, axes: int, what: str, least: int = 1) -> tuple[int, ...]:
    return tuple(check_count(part, what, least) for part in per_axis(given, axes, what))


def as_sizes(given: Any, what: str) -> tuple[Any, ...]:
    """One size or several. They may be symbolic, so each is checked when its node runs."""
    if isinstance(given, str):
        raise GraphError(f"{what} must be whole numbers, not {given!r}")
    return tuple(given) if np.iterable(given) else (given,)


def check_dtype(given: Any, what: str) -> np.dtype:
    """The dtype that an engine holds a result in. One that would have to round is refused."""
    asked = as_dtype(given, what)
    if (held := held_as(asked, what)) != asked and asked.itemsize < 4:
        raise GraphError(f"{what}: engines cannot round to {asked}; use {held}")
    return held


def as_element(given: Any, dtype: np.dtype, what: str) -> float:
    """A number as an element of `dtype`. A float becomes an integer by dropping its fraction."""
    if is_float(dtype):
        return check_float(given, what)
    if dtype == BOOL:
        return check_float(given, what) != 0
    if not isinstance(given, int | float) or not -(2**63) <= given < 2**63:
        raise GraphError(f"{what} must be a number that fits int64, not {given!r}")
    return int(given)
