"""An optimizer's groups of parameters, which are given and read as PyTorch's are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import repeat
from numbers import Real
from typing import Any

import numpy as np

from graph.compile.update.in_place import InPlace
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT64
from graph.engines.errors import GraphError
from graph.engines.tensor import Tensor
from graph.engines.watch import Watched
from graph.ops.arguments import check_nonnegative

Params = Iterable[Parameter] | Iterable[Mapping[str, Any]]
Options = Mapping[str, Any]
Check = Callable[[Options], None]
SHARED = {"max_grad_norm", "no_decay"}
_ABSENT = object()
_NUMPY = np.ndarray, np.generic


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


def check_nothing(options: Options) -> None:
    pass


def is_number(item: Any) -> bool:
    return isinstance(item, Real) and not isinstance(item, bool)


def map_numbers(function: Callable[[Any], Any], option: Any) -> Any:
    """The option with `function` applied to each number in it, in order."""
    if type(option) in (tuple, list):
        return tuple([map_numbers(function, item) for item in option])
    return function(option) if is_number(option) else option


def _numbers(option: Any) -> list[float]:
    found: list[float] = []
    map_numbers(found.append, option)
    return found


def _any_number(number: float) -> type:
    return Real


def _alike(old: Any, new: Any, seen: Callable[[Any], Any]) -> bool:
    """Whether two options are equal once `seen` is applied to each of their numbers."""
    if type(old) is type(new) is float:
        return seen(old) == seen(new)
    if type(old) is type(new) is tuple and len(old) == len(new):
        return all(map(_alike, old, new, repeat(seen)))
    try:
        return map_numbers(seen, old) in {map_numbers(seen, new)}
    except TypeError:  # an array or a dict, which may have been changed in place
        return False


def comparable(option: Any) -> Any:
    """An option in a form whose repr is the same in every process, and so holds no address."""
    if isinstance(option, tuple | list):
        return list(map(comparable, option))
    if isinstance(option, Mapping):
        return sorted([(repr(key), comparable(it)) for key, it in option.items()])
    if isinstance(option, np.ndarray):
        return option.tobytes()
    if isinstance(option, Real):
        return float(option)
    return option if isinstance(option, str | None) else getattr(option, "__name__", "object")


def _unboxed(option: Any) -> Any:
    """A scalar of NumPy or ml_dtypes as Python's own."""
    return option.item() if isinstance(option, _NUMPY) and option.ndim == 0 else option


def _checked(key: str, option: Any) -> Any:
    if key in SHARED:
        raise GraphError(f"{key} is an option of the optimizer, not of a group")
    if key == "step":
        raise GraphError('no option may be called "step", since hyper["step"] counts the updates')
    if type(option) in (tuple, list):
        items = tuple(map(_unboxed, option))
        # A list of numbers becomes a tuple, since a change to one of its items would go unnoticed.
        option = items if items and all(map(is_number, items)) else option
    else:
        option = _unboxed(option)
    return check_nonnegative(option, key) if key == "lr" else option


class Recorded(Watched):
    """What the recorded updates of a group depend on, so that a change can invalidate them."""

    def __init__(self) -> None:
        super().__init__()
        self.revision = 0
        """It rises when the updates must be recorded again."""
        self.assumed: dict[str, set[Callable[[Any], Any]]] = {}
        """By option, the functions of its numbers that must not change: `_any_number` if they are
        read from memory, `bool` if the update branched on them, and `repr` if it used a value."""
        self.numbers: dict[tuple[str | None, str], tuple[State, Callable[[Options], Any]]] = {}
        """The vectors of numbers that the updates read from memory, each with the function that
        fills it. The key is the option, or None for several, and the device, so none ever moves."""
        self.traces: dict[Parameter, tuple[Any, InPlace]] = {}
        """For each parameter, the cache key of the latest trace of `update`, and that trace."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorded, ()  # nothing is recorded for a copy


class Group(Mapping[str, Any]):
    """Options by name. All but "params" may be set at any step.

    It also holds "max_grad_norm" and "no_decay", which it does not list, since only the optimizer
    sets those, for all its groups.
    """

    def __init__(self, options: Options, check: Check, shared: Options) -> None:
        self._options = {key: _checked(key, option) for key, option in options.items()} | {**shared}
        self._check = check
        check(self._options)
        self.altered: set[str] = set()
        """The options that were set after the optimizer was made."""
        self.recorded = Recorded()
        self.shapes_state = False
        """Whether `init_state` looks at the options."""
        self.state_is_stale = True
        self._digest = b""

    def __getitem__(self, key: str) -> Any:
        return self._options[key]

    def __contains__(self, key: object) -> bool:
        return key in self._options and key not in SHARED

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __iter__(self) -> Iterator[str]:
        return iter([key for key in self._options if key not in SHARED])

    def __len__(self) -> int:
        return len(self._options) - len(SHARED)

    def __repr__(self) -> str:
        return repr(dict(self))

    def update(self, options: Any = (), /, **more: Any) -> None:
        """Sets several options: all of them, or none."""
        self.assign(self.checked(dict(options, **more)))

    def checked(self, options: Options) -> dict[str, Any]:
        """The changes as it would hold them. It raises if they are not allowed."""
        changes = {key: _checked(key, option) for key, option in options.items()}
        if "params" in changes:
            raise GraphError("params is fixed once the optimizer is made")
        if changes.keys() != {"lr"}:  # a schedule sets it at every step, and it is checked above
            self._check(self._options | changes)
        return changes

    def assign(self, changes: Options) -> None:
        """Sets options without checking them."""
        self.replace({**self._options, **changes}, changes)
        self.altered.update(changes)

    def restorer(self) -> Callable[[], None]:
        """A function that brings back the options as they are now."""
        options, altered = self._options, {*self.altered}

        def restore() -> None:
            self.replace(options, {*options, *self._options})
            self.altered = altered

        return restore

    def invalidate(self) -> None:
        """Has every update of the group recorded again."""
        self.recorded.revision += 1
        self.recorded.changed()

    def replace(self, options: Options, changed: Collection[str]) -> None:
        """Takes on options that have been checked, and tells the recorded updates."""
        old, self._options, recorded = self._options, {**options}, self.recorded
        self._digest = b""
        for key in changed:
            assumed = recorded.assumed.get(key)
            if key == "lr" and not assumed:
                continue  # a schedule sets it at every step
            pair = old.get(key, _ABSENT), options.get(key, _ABSENT)
            if key in SHARED:  # even a call that only accumulates depends on whether it clips
                assumed = {_any_number, *(assumed or ())}
            if assumed and not all(_alike(*pair, seen) for seen in assumed):
                recorded.assumed.pop(key, None)
                recorded.numbers = {at: it for at, it in recorded.numbers.items() if at[0] != key}
                self.invalidate()
            if self.shapes_state and key != "lr" and not _alike(*pair, bool):
                self.state_is_stale = True
                recorded.changed()
        for (source, _), (state, read) in recorded.numbers.items():
            if source is None or source in changed:
                state.write(read(options))

    def assume(self, key: str, seen: Callable[[Any], Any] = _any_number) -> None:
        """Notes that a recorded update holds only while the option stays as it is. Its numbers may
        change, as long as `seen` of each does not."""
        self.recorded.assumed.setdefault(key, set()).add(seen)
        self._digest = b""

    def digest(self, names: set[str]) -> bytes:
        """These options and any other that an update reads, to compare with another process's."""
        if not self._digest:
            keys = sorted((names | self.recorded.assumed.keys()) - SHARED)
            exempt = [p in self["no_decay"] for p in self["params"]] if self["no_decay"] else []
            options = [comparable(self._options.get(key)) for key in (*keys, "max_grad_norm")]
            self._digest = repr((len(self["params"]), options, exempt)).encode()
        return self._digest

    def numbers(self, key: str, engine: Engine) -> Tensor:
        """The numbers in one option, as a vector that follows its changes."""
        self.assume(key)
        return self.vector(lambda options: _numbers(options[key]), engine, key)

    def vector(
        self, read: Callable[[Options], Any], engine: Engine, key: str | None = None
    ) -> Tensor:
        """`read(options)`, kept up to date in memory, so that a new number needs no new plan."""
        numbers = self.recorded.numbers
        if (key, engine.location) not in numbers:
            state = State.of(np.array(read(self._options), FLOAT64), FLOAT64)
            state.on(engine)
            numbers[key, engine.location] = state, read
        return numbers[key, engine.location][0].tensor
