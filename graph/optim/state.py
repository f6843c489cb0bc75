"""What an optimizer keeps for each parameter, and the float32 master of a bfloat16 one.

A master is the state `MASTER`, with the parameter's shape. An update starts from the master where
that still rounds to the parameter, and from the parameter elsewhere, and then writes both. So an
assignment to a parameter takes effect with no word to its optimizer. A new master is a copy of
its parameter, since an update of a few rows of a table writes only those.

To keep the state in another library's memory, override `_state_for`. For a narrow parameter, give
float32 moments and, as `MASTER`, a `State.over` a float32 array that is laid out as the parameter
is. `init_state` does not list the master.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from graph.core.fixed import FixedDict
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines.arrays import as_array, has_own_dtype, held_as
from graph.engines.dtypes import INT64, is_narrow, widened
from graph.engines.errors import GraphError, blame
from graph.optim.groups import Group

MASTER = "float32_master"


class _States(FixedDict):
    refusal = (
        "an optimizer's state cannot be replaced: write to it, as in "
        'opt.state[p]["exp_avg"].write(0), or make another optimizer'
    )


class StateByParameter:
    """The part of `Optimizer` that makes and holds its state."""

    param_groups: tuple[Group, ...]
    _states: dict[Parameter, dict[str, State]] = _States()
    _state_changes = 0
    _frozen_without_state = frozenset[Parameter]()
    """The narrow parameters that were frozen when they would have been given state."""

    def init_state(self, p: Parameter) -> Mapping[str, Any]:
        """The arrays that it keeps for a parameter, as they are before the first update. A
        bfloat16 parameter shows itself here as float32."""
        return {}

    @property
    def state(self) -> dict[Parameter, dict[str, State]]:
        """By parameter, the arrays of `init_state`, the count "step" and any master. They are made
        on first use, and a change of options adds or drops any that depend on it. A bfloat16
        parameter has none until it is unfrozen."""
        for group in self.param_groups:
            if group.state_is_stale:
                self._change_states({p: self._state_for(p) for p in group["params"]})
                group.state_is_stale = False
        if unfrozen := [
            p for p in self._frozen_without_state if p.requires_grad and not self._states.get(p)
        ]:
            self._change_states({p: self._state_for(p) for p in unfrozen})
        return self._states

    def _ensure_state(self, p: Parameter) -> dict[str, State]:
        """Its state. A frozen parameter that has a gradient or saved state gets some here."""
        if not self.state[p]:
            self._change_states({p: self._made(p, {})})
        return self._states[p]

    def _restart_state(self, p: Parameter) -> None:
        """Resets its state, in place, to what it would be before a first update."""
        for name, initial in self._made(p, {}).items():
            self._ensure_state(p)[name].write(initial.array)

    def moments(self) -> list[State]:
        """All of `state`, step counts and masters included."""
        return [state for own in self.state.values() for state in own.values()]

    def _set_state(self, p: Parameter, own: dict[str, State]) -> None:
        """Unlike `_change_states`, it does not have the updates recorded again."""
        self._states = _States({**self.state, p: _States(own)})

    def _change_states(self, changes: Mapping[Parameter, dict[str, State]]) -> None:
        states = _States({**self._states, **{p: _States(own) for p, own in changes.items()}})
        self._state_changes += states != self._states
        self._states = states

    def _state_for(self, p: Parameter) -> dict[str, State]:
        kept = self._states.get(p, {})
        if is_narrow(p.dtype) and not (p.requires_grad or kept):
            self._frozen_without_state |= {p}
            return {}
        return self._made(p, kept)

    def _made(self, p: Parameter, kept: Mapping[str, State]) -> dict[str, State]:
        """Its state as `init_state` gives it, but with each `kept` array that still fits."""
        states = {}
        try:
            for name, given in self._initial_arrays(p).items():
                array = as_array(given, f"state {name!r}")
                weak = array.dtype.kind == "f" and not has_own_dtype(given)
                spec = array.shape, widened(p.dtype) if weak else held_as(array.dtype)
                if name in kept and kept[name].tensor.spec == spec:
                    states[name] = kept[name]
                else:
                    states[name] = State(*spec)
                    if name == MASTER and is_narrow(p.dtype):
                        array = p.state.on_host()
                    if array.any():  # zeros take no memory until they are first written
                        states[name].write(array)
        except Exception as error:
            blame(error, f"{type(self).__name__}.init_state of {p.name!r}")
            raise
        return states

    def _initial_arrays(self, p: Parameter) -> dict[str, Any]:
        narrow = is_narrow(p.dtype)
        kind: type = type(p)
        arrays = self.init_state(_widened_kind(kind)(p) if narrow else p)
        if not isinstance(arrays, Mapping) or not all(isinstance(key, str) for key in arrays):
            raise GraphError(f"it must return a dict of arrays by name, not {arrays!r}")
        if "step" in arrays:
            raise GraphError('the name "step" is taken: hyper["step"] counts the updates')
        if narrow and MASTER in arrays:
            raise GraphError(f'the name "{MASTER}" is taken: the optimizer keeps the master itself')
        master = {MASTER: np.broadcast_to(widened(p.dtype).type(), p.shape)} if narrow else {}
        return {**arrays, **master, "step": np.zeros((), INT64)}


class _Widened:
    """A narrow parameter as `init_state` sees it. It equals the parameter, and hashes as that."""

    _narrow: Parameter

    def __init__(self, p: Parameter) -> None:
        vars(self).update(vars(p), _narrow=p)

    @property
    def dtype(self) -> np.dtype:
        return widened(self._narrow.dtype)

    @property
    def data(self) -> np.ndarray:
        return self._narrow.state.on_host().astype(self.dtype)

    def __hash__(self) -> int:
        return hash(self._narrow)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._narrow

    def __ne__(self, other: object) -> bool:
        return not self == other


@functools.cache
def _widened_kind(kind: type) -> type:
    """A subclass, so that Python asks it first whichever side of `==` it stands on."""
    return type(kind.__name__, (_Widened, kind), {})
