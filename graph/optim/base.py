"""The base class of all optimizers: their groups, their state, and the launches of an update."""

from __future__ import annotations

import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from graph.compile.update.in_place import InPlace, in_turn
from graph.compile.update.optimizers import UpdateReplays
from graph.compile.update.row_updates import Gathered, Rows
from graph.compile.update.window import Progress, drop_unclaimed
from graph.core.access import ids
from graph.core.fixed import FixedList, fixed
from graph.core.parameter import Parameter, check_dtypes
from graph.core.state import State
from graph.core.transaction import Access, transaction
from graph.core.value import Value
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor
from graph.engines.watch import Watched
from graph.optim.arguments import NoDecay, check_max_grad_norm, exempt_from_decay
from graph.optim.attributes import OptionsAsAttributes
from graph.optim.groups import (
    SHARED,
    Check,
    Group,
    Options,
    Params,
    check_nothing,
    comparable,
    given_groups,
)
from graph.optim.old_pickles import constructor_arguments, own_fields
from graph.optim.state import StateByParameter
from graph.optim.tracing import Rule, trace_update

Values = dict[str, Value]
Gradients = Mapping[Parameter, Tensor]
TensorOf = Callable[[State], Tensor]


class _Params(FixedList):
    refusal = "an optimizer's parameters are fixed: make another optimizer, or compile with a list"


@fixed("params param_groups", "make another optimizer")
class Optimizer(OptionsAsAttributes, StateByParameter, ABC):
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
        self.params: list[Parameter] = _Params(p for group in groups for p in group["params"])
        shared = {
            "max_grad_norm": check_max_grad_norm(max_grad_norm),
            "no_decay": exempt_from_decay(no_decay, self.params),
        }
        self.param_groups = tuple(Group(it, type(self)._check_options, shared) for it in groups)
        """Each group's options by name. They may change at any step."""
        self.compiled_steps = weakref.WeakKeyDictionary[Any, None]()
        """The compiled steps that update through it, in order."""
        self.unclaimed: list[Progress] = []
        """Steps' counters and waiting calls from a load or a copy, until a step takes them."""
        self._groups = {p: group for group in self.param_groups for p in group["params"]}
        self._option_names = set(defaults)
        self._dtypes = {p: p.dtype for p in self.params}
        self._replays = UpdateReplays()
        for p in self.params:
            p.mark_rows(self._is_lazy(p))

    def __getstate__(self) -> tuple[dict[str, Any], list[State | None]]:
        """A copy has its parameters' gradients, and any calls that wait in its compiled steps."""
        fields = vars(self) | {"compiled_steps": None, "unclaimed": self.progress()}
        return fields, [p.grad_state for p in self.params]

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # as release 0.1 wrote it
            Optimizer.__init__(self, **constructor_arguments(state))
            self._change_states(state["state"])
            vars(self).update(own_fields(state), _constructing=False)
            return
        vars(self).update(state[0], compiled_steps=weakref.WeakKeyDictionary())
        for p, grad in zip(self.params, state[1]):
            p.grad_state = grad
            if self._is_lazy(p):
                p.mark_rows(True)

    @abstractmethod
    def update(
        self, p: Any, grad: Any, state: Values, hyper: Options
    ) -> tuple[Value, Mapping[str, Value]]:
        """The next value of a parameter and of its state. It is traced, and then replayed.

        `p`, `grad` and the state are values of known shape and dtype. `hyper` has the group's
        options, each number as a value, and "step", which counts this parameter's updates from 1.
        For a bfloat16 parameter, `p` is its master and `grad` is float32 too.

        The numbers act as Python's floats do: they are float64 among themselves, and never widen
        float32. It may use ops, numbers and arrays, but no other parameter, custom node or random
        op. It is traced again when an attribute of `self` that it read is assigned, or an option
        that is not a number changes, so keep whatever changes often as a number in the group.
        """

    def group_of(self, p: Parameter) -> Options:
        """The options of a parameter, for an `init_state` that depends on them."""
        if p not in self._groups:
            raise GraphError(f"{p!r} is not a parameter of this optimizer")
        self._groups[p].shapes_state = True
        return self._groups[p]

    @property
    def lr(self) -> float:
        """The learning rate that all groups share. Every other option is such an attribute too."""
        return self._shared("lr")

    @lr.setter
    def lr(self, lr: float) -> None:
        self._set_shared("lr", lr)

    @property
    def max_grad_norm(self) -> float | None:
        return self.param_groups[0]["max_grad_norm"]

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        self.set_options([{"max_grad_norm": check_max_grad_norm(limit)}] * len(self.param_groups))

    @property
    def no_decay(self) -> tuple[Parameter, ...]:
        """The parameters that get no weight decay. Assign whatever the constructor takes."""
        return tuple([p for p in self.params if p in self.param_groups[0]["no_decay"]])

    @no_decay.setter
    def no_decay(self, no_decay: NoDecay) -> None:
        exempt = exempt_from_decay(no_decay, self.params)
        self.set_options([{"no_decay": exempt}] * len(self.param_groups))

    def set_options(self, changes: Sequence[Options]) -> None:
        """Sets options for each group, `max_grad_norm` and `no_decay` among them."""
        for group, options in zip(self.param_groups, changes):
            own = {key: it for key, it in options.items() if key not in SHARED}
            group.assign({**options, **group.checked(own)})

    def options_restorer(self) -> Callable[[], None]:
        """A function that brings back the options, and so the state, as they are now."""
        states, groups = self.state, [group.restorer() for group in self.param_groups]

        def restore() -> None:
            for restore_group in groups:
                restore_group()
            self._change_states(states)

        return restore

    def progress(self) -> list[Progress]:
        """The counters and waiting calls of its compiled steps, and any that are `unclaimed`."""
        return [*(step.progress() for step in self.compiled_steps), *self.unclaimed]

    def watched(self) -> list[Watched]:
        """One of these changes whenever `revision` may have."""
        return [group.recorded for group in self.param_groups]

    def revision(self) -> int:
        """Launches that were recorded at another revision are out of date."""
        check_dtypes(self._dtypes, "optimizer")
        _ = self.state
        return self._state_changes + sum(group.recorded.revision for group in self.param_groups)

    def fingerprint(self) -> int:
        """Equal for optimizers that would make the same update from the same state."""
        digests = [group.digest(self._option_names) for group in self.param_groups]
        if read := self._read_by_update and self._read_attributes():
            digests.append(repr(comparable(read)).encode())
        return zlib.crc32(b"".join([type(self).__name__.encode(), *digests]))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for p in self.params:
            if set_to_none:
                p.grad_state = None
            elif p.grad_state is not None:
                p.grad = np.full(p.shape, p.no_gradient, p.dtype)

    @transaction(lambda self: Access(writes=ids(self.params)), one_caller=False)
    def step(self) -> None:
        """Updates every parameter that has a gradient: all of them, or none. If it clips and the
        gradients are not finite, it warns and updates none."""
        if self.unclaimed:
            drop_unclaimed(self.unclaimed)
        self._replays.step(self)

    def check_compilable(self) -> None:
        if getattr(self.step, "__func__", None) is not Optimizer.step:
            raise GraphError(
                f"{type(self).__name__} overrides step, which a compiled step never calls: write "
                "the change in update, or use g.compile(backward=True) and call opt.step()"
            )

    def clips(self) -> bool:
        return self.param_groups[0]["max_grad_norm"] is not None

    def takes_rows(self, p: Parameter) -> bool:
        """Whether its rule works on each row alone, and changes no bit of one with no gradient."""
        return False

    def _is_lazy(self, p: Parameter) -> bool:
        """Whether it leaves alone the rows that were not looked up, whatever its rule would do."""
        return False

    def _overrides(self, owner: type) -> bool:
        """Whether a subclass or an assignment has replaced `owner`'s `init_state` or `update`."""
        return any(
            getattr(getattr(self, name), "__func__", None) is not getattr(owner, name)
            for name in ("init_state", "update")
        )

    def updates(
        self, engine: Engine, storage: Engine, grads: Gradients, squares: Tensor | None
    ) -> list[Launch]:
        """The launches that apply contiguous gradients of its parameters. `engine` launches at once
        whatever must come before any write. `storage` holds the state, and differs only under the
        tracer. If it clips, `squares` is the sum of the squares of the gradients."""
        rows = Gathered(engine, storage)
        for p, grad in grads.items():
            if isinstance(grad, Rows):
                own = [it for name, it in self._ensure_state(p).items() if name != "step"]
                rows.add(grad, [p.state, *own], type(self).__name__)
        launches = self._apply_rule(engine, storage, grads, squares, rows.tensor_of)
        return [*rows.gathers, *launches, *rows.scatters]

    def _apply_rule(
        self,
        engine: Engine,
        storage: Engine,
        grads: Gradients,
        squares: Tensor | None,
        at: TensorOf,
    ) -> list[Launch]:
        calls = [
            (
                self._traced_update(p, grad.dtype, storage, at),
                [grad] if squares is None else [grad, squares],
            )
            for p, grad in grads.items()
        ]
        return in_turn(engine, calls)

    def _traced_update(self, p: Parameter, grad: np.dtype, engine: Engine, at: TensorOf) -> InPlace:
        group, label, lazy = self._groups[p], type(self).__name__, self._is_lazy(p)
        if lazy and not p.marks_rows:
            raise GraphError(
                f"{p.name!r} was given to another optimizer after this {label} was made, so its "
                f"gradient no longer says which rows were looked up: make the {label} last"
            )
        state = {name: at(it) for name, it in self._ensure_state(p).items()}
        weights = at(p.state)
        key = weakref.ref(engine), group.recorded.revision, grad, weights, *state.values()
        if group.recorded.traces.get(p, (None,))[0] != key:
            with self._noting_reads():
                rule = Rule(self.update, label, group, p not in group["no_decay"], lazy)
                traced = trace_update(rule, p.name, weights, grad, state, engine)
                group.recorded.traces[p] = key, traced
        return group.recorded.traces[p][1]
