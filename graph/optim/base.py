"""The base class of all optimizers: their groups, their state, and the launches of an update."""

from __future__ import annotations

import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from graph.compile.in_place import InPlace, in_turn
from graph.compile.update import UpdateReplays
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.core.value import Value
from graph.engines.arrays import as_array, held_as
from graph.engines.base import Engine
from graph.engines.dtypes import INT64
from graph.engines.errors import GraphError, blame
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor
from graph.engines.watch import Watched
from graph.ops.arguments import check_nonnegative
from graph.optim.groups import Check, Group, Options, Params, check_nothing, given_groups
from graph.optim.tracing import Rule, trace_update
from graph.parameter_names import all_names

NoDecay = Iterable[Parameter | str] | Callable[[Parameter], bool]
Values = dict[str, Value]
Gradients = Mapping[Parameter, Tensor]


class _Steps(weakref.WeakSet[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Steps, ()  # no step updates through a copy of the optimizer


class Optimizer(ABC):
    """A subclass gives `init_state` and `update`.

    `params` lists parameters, or dicts that hold some as "params" beside options of their own.
    The other groups take `defaults`, which may also be given as keywords.

    `max_grad_norm` scales all gradients together so that their norm is at most that; `.grad` stays
    as it is. `no_decay` makes the option "weight_decay" zero for some parameters: it lists them or
    their names, or is a function that is true for them.
    """

    kernel = ""
    """The fused kernel that does the work of `update`, if there is one."""
    _check_options: ClassVar[Check] = check_nothing
    """Raises if a group may not have some options."""

    def __init__(
        self,
        params: Params,
        max_grad_norm: float | None = None,
        no_decay: NoDecay = (),
        *,
        defaults: Options | None = None,
        **options: Any,
    ) -> None:
        if defaults is not None and options:
            raise GraphError(f"{type(self).__name__} takes no argument {min(options)!r}")
        if isinstance(max_grad_norm, Mapping):
            raise GraphError(
                "give the options by keyword: Optimizer.__init__(params, defaults=...)"
            )
        defaults = {**(defaults or options)}
        groups = [defaults | group for group in given_groups(params)]
        self.params: list[Parameter] = [p for group in groups for p in group["params"]]
        self._max_norm = (
            None if max_grad_norm is None else check_nonnegative(max_grad_norm, "max_grad_norm")
        )
        self._no_decay = self._exempt(no_decay)
        self.param_groups = tuple(Group(group, type(self)._check_options) for group in groups)
        """Each group's options by name. They may change at any step."""
        self.compiled_steps = _Steps()
        """The compiled steps that update through it."""
        self._groups = {p: group for group in self.param_groups for p in group["params"]}
        self._option_names = set(defaults)
        layout = [[p in self._no_decay for p in group["params"]] for group in groups]
        self._choices = repr((self.kernel or type(self).__name__, self._max_norm, layout)).encode()
        self._states: dict[Parameter, dict[str, State]] = {}
        self._state_changes = 0
        self._replays = UpdateReplays()

    def init_state(self, p: Parameter) -> Mapping[str, Any]:
        """The arrays that it keeps for a parameter, as they are before the first update."""
        return {}

    @abstractmethod
    def update(
        self, p: Any, grad: Any, state: Values, hyper: Options
    ) -> tuple[Value, Mapping[str, Value]]:
        """The next value of a parameter and of its state. It is traced, and then replayed.

        `p`, `grad` and the state are values of known shape and dtype. `hyper` has the group's
        options, each number as a value, and "step", which counts this parameter's updates from 1.
        """

    def group_of(self, p: Parameter) -> Options:
        """The options of a parameter, for an `init_state` that depends on them."""
        if p not in self._groups:
            raise GraphError(f"{p!r} is not a parameter of this optimizer")
        self._groups[p].shapes_state = True
        return self._groups[p]

    def _exempt(self, no_decay: NoDecay) -> set[Parameter]:
        if callable(no_decay):
            return set(filter(no_decay, self.params))
        exempt = set()
        for item in [no_decay] if isinstance(no_decay, str | Parameter) else no_decay or ():
            if isinstance(item, Parameter):
                exempt.add(item)
            elif named := [
                p for p in self.params if isinstance(item, str) and item in all_names(p)
            ]:
                exempt.update(named)
            else:
                raise GraphError(f"no_decay lists {item!r}, but no parameter has that name")
        return exempt

    @property
    def lr(self) -> float:
        """The learning rate that all groups share."""
        return self._shared_lr()

    @lr.setter
    def lr(self, lr: float) -> None:
        self._shared_lr()
        for group in self.param_groups:
            group["lr"] = lr

    def _shared_lr(self) -> float:
        try:
            rates = [group["lr"] for group in self.param_groups]
        except KeyError:
            raise GraphError(f'{type(self).__name__} has no option "lr"') from None
        if len(set(rates)) > 1:
            raise GraphError(
                f"the groups have different learning rates, {rates}: "
                'use opt.param_groups[i]["lr"] in place of opt.lr'
            )
        return rates[0]

    @property
    def state(self) -> dict[Parameter, dict[str, State]]:
        """By parameter, the arrays of `init_state` and the count "step". They are made on first
        use, and a change of options adds or drops any that depend on it."""
        for group in self.param_groups:
            if group.state_is_stale:
                states = self._states | {p: self._state_for(p) for p in group["params"]}
                self._state_changes += states != self._states
                self._states, group.state_is_stale = states, False
        return self._states

    def _state_for(self, p: Parameter) -> dict[str, State]:
        kept, states = self._states.get(p, {}), {}
        try:
            arrays = self.init_state(p)
            if not isinstance(arrays, Mapping) or not all(isinstance(key, str) for key in arrays):
                raise GraphError(f"it must return a dict of arrays by name, not {arrays!r}")
            if "step" in arrays:
                raise GraphError('the name "step" is taken: hyper["step"] counts the updates')
            for name, given in {**arrays, "step": np.zeros((), INT64)}.items():
                array = as_array(given, f"state {name!r}")
                weak = array.dtype.kind == "f" and not hasattr(given, "dtype")
                spec = array.shape, p.dtype if weak else held_as(array.dtype)
                if name in kept and kept[name].tensor.spec == spec:
                    states[name] = kept[name]
                else:
                    states[name] = State(*spec)
                    if array.any():  # zeros take no memory until they are first written
                        states[name].write(array)
        except Exception as error:
            blame(error, f"{type(self).__name__}.init_state of {p.name!r}")
            raise
        return states

    @contextmanager
    def setting(self, changes: Sequence[Options]) -> Iterator[None]:
        """Sets options for each group. If the block fails, they and the state are as before."""
        states = self.state
        before = [(group, dict(group), set(group.altered)) for group in self.param_groups]
        try:
            for group, options in zip(self.param_groups, changes):
                group.update(options)
            yield
        except BaseException:
            for (group, options, altered), changed in zip(before, changes):
                group.replace(options, changed)
                group.altered = altered
            self._state_changes += states != self._states
            self._states = states
            raise

    def moments(self) -> list[State]:
        """All of `state`, step counts included."""
        return [state for own in self.state.values() for state in own.values()]

    def watched(self) -> list[Watched]:
        """One of these changes whenever `revision` may have."""
        return [group.recorded for group in self.param_groups]

    def revision(self) -> int:
        """Launches that were recorded at another revision are out of date."""
        _ = self.state
        return self._state_changes + sum(group.recorded.revision for group in self.param_groups)

    def fingerprint(self) -> int:
        """Equal for optimizers that would make the same update from the same state."""
        digests = [group.digest(self._option_names) for group in self.param_groups]
        return zlib.crc32(b"".join([self._choices, *digests]))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for p in self.params:
            if set_to_none:
                p.grad_state = None
            elif p.grad_state is not None:
                p.grad = np.zeros(p.shape, p.dtype)

    def step(self) -> None:
        """Updates every parameter that has a gradient: all of them, or none."""
        self._replays.step(self)

    def clips(self) -> bool:
        return self._max_norm is not None

    def updates(
        self, engine: Engine, storage: Engine, grads: Gradients, squares: Tensor | None
    ) -> list[Launch]:
        """The launches that apply contiguous gradients of its parameters. `engine` launches at once
        whatever must come before any write. `storage` holds the state, and differs only under the
        tracer. If it clips, `squares` is the sum of the squares of the gradients."""
        calls = [
            (self._traced_update(p, storage), [grad] if squares is None else [grad, squares])
            for p, grad in grads.items()
        ]
        return in_turn(engine, calls)

    def _traced_update(self, p: Parameter, engine: Engine) -> InPlace:
        group, state = self._groups[p], self.state[p]
        tensors = [it.on(engine) for it in (p.state, *state.values())]
        key = weakref.ref(engine), group.recorded.revision, *tensors
        if group.recorded.traces.get(p, (None,))[0] != key:
            decays = p not in self._no_decay
            rule = Rule(self.update, type(self).__name__, group, decays, self._max_norm)
            group.recorded.traces[p] = key, trace_update(rule, p, state, engine)
        return group.recorded.traces[p][1]
