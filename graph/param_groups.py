"""An optimizer's groups of parameters, which are given and read as PyTorch's are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines.dtypes import FLOAT64
from graph.engines.errors import GraphError
from graph.ops.arguments import check_nonnegative

Params = Iterable[Parameter] | Iterable[Mapping[str, Any]]
_SHARED = {"max_grad_norm", "no_decay"}


def given_groups(params: Params) -> list[dict[str, Any]]:
    """An optimizer's first argument as dicts, whose "params" are tuples that share nothing."""
    if isinstance(params, Parameter):
        raise GraphError("an optimizer takes a list of parameters, not a single one")
    items = _in_order(params)
    grouped = items and all(isinstance(item, Mapping) for item in items)
    groups = [dict(item) for item in items] if grouped else [{"params": items}]
    for group in groups:
        if "params" not in group:
            raise GraphError(f'a group needs "params", and has only {list(group)}')
        if misplaced := group.keys() & _SHARED:
            raise GraphError(f"{min(misplaced)} is an option of the optimizer, not of a group")
        own = group["params"]
        group["params"] = (own,) if isinstance(own, Parameter) else _in_order(own)
    everything = [p for group in groups for p in group["params"]]
    if strays := [p for p in everything if not isinstance(p, Parameter)]:
        raise GraphError(f"an optimizer takes Parameters, not {type(strays[0]).__name__}")
    if not everything or len(set(everything)) < len(everything):
        raise GraphError("an optimizer needs at least one parameter, and each only once")
    return groups


def _in_order(items: Any) -> tuple[Any, ...]:
    # The order of a set changes from run to run, and with it the bits of the gradient norm.
    if isinstance(items, set | frozenset | Mapping) or not isinstance(items, Iterable):
        kind = type(items).__name__
        raise GraphError(f"an optimizer takes a list of parameters or of groups, not a {kind}")
    return tuple(items)


def learning_rate(given: Any) -> float:
    return check_nonnegative(given[()] if isinstance(given, np.ndarray) else given, "lr")


class Group(Mapping[str, Any]):
    """Options by name. "lr" may be set, and so may a key of the user's own."""

    def __init__(
        self, options: Mapping[str, Any], fixed: Iterable[str], after_lr: Sequence[float]
    ) -> None:
        self._fixed = {"params", *_SHARED, *fixed}
        self._options = {**options, "lr": learning_rate(options["lr"])}
        # In memory and not in the launch, so that a compiled step sees a new lr with no new plan.
        self.numbers = np.array([self["lr"], *after_lr], FLOAT64)
        self.hyper = State.of(self.numbers, FLOAT64)

    def __getitem__(self, key: str) -> Any:
        return self._options[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self.numbers[0] = value = learning_rate(value)
            self.hyper.write(self.numbers)
        elif key in self._fixed:
            raise GraphError(f'{key} is fixed once the optimizer is made: only "lr" can change')
        self._options[key] = value

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def __repr__(self) -> str:
        return repr(self._options)
