"""Loads a state dict: all of it or, if anything does not fit, none of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graph.core.parameter import Buffer, Parameter
from graph.core.transaction import begin_commit, run_to_the_end
from graph.engines.arrays import as_array, check_cast
from graph.engines.errors import GraphError, listed, warn_user

_MOST_SHOWN = 8


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load(targets: Mapping[str, Parameter], given: Any, strict: bool, what: str) -> UnmatchedKeys:
    """A tied parameter has several keys, and any one of them is enough."""
    if not isinstance(given, Mapping):
        raise GraphError(f"{what} takes a dict of arrays by key, not a {type(given).__name__}")
    staged: dict[Parameter, tuple[str, np.ndarray]] = {}
    causes = []
    present = {key: p for key, p in targets.items() if key in given}
    for key, p in present.items():
        try:
            array = _copy_for(p, given[key], repr(key))
        except GraphError as error:
            causes.append(str(error))
            continue
        first_key, first = staged.setdefault(p, (key, array))
        if first is not array and not np.array_equal(first, array, equal_nan=True):
            causes.append(f"{first_key!r} and {key!r} are tied, but their values differ")

    covered = {*present.values(), *(p for p in targets.values() if _is_optional(p))}
    missing = [key for key, p in targets.items() if p not in covered]
    unexpected = [key for key in given if key not in targets]
    sides = ("the dict lacks", missing), ("the module lacks", unexpected)
    unmatched = [f"{side} {listed(keys, _MOST_SHOWN)}" for side, keys in sides if strict and keys]
    if missing and unexpected and not present:
        raise GraphError(
            f"{what}: nothing would load: the dict has {listed(unexpected)}, and the module "
            f"{listed(missing)}"
        )
    if causes or unmatched:
        hint = "" if causes else ". Use strict=False to load the rest"
        raise GraphError(f"{what}: {_some(unmatched + causes)}{hint}")

    if missing:
        warn_user(f"{what}: the dict lacks {listed(missing)}, which stay as they were", UserWarning)
    begin_commit()
    run_to_the_end([partial(setattr, p, "data", array) for p, (_, array) in staged.items()])
    return UnmatchedKeys(missing, unexpected)


def _is_optional(p: Parameter) -> bool:
    return isinstance(p, Buffer) and p.optional


def _copy_for(p: Parameter, given: Any, what: str) -> np.ndarray:
    """It is a copy because `given` may be the memory of a parameter that is written earlier."""
    if isinstance(given, Parameter):
        given = given.state.read()
    array = as_array(given, what)
    if array.shape != p.shape:
        raise GraphError(f"{what} has shape {array.shape}, not {p.shape}")
    check_cast(array, p.dtype, what)
    return array.astype(p.dtype)


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_SHOWN} more" if len(items) > _MOST_SHOWN else ""
    return "; ".join(items[:_MOST_SHOWN]) + more
