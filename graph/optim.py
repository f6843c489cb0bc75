"""Optimizers with PyTorch's arguments and arithmetic. An update is one fused launch."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakSet

import numpy as np

from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines import default_engine
from graph.engines.base import Engine, Launch
from graph.engines.errors import GraphError
from graph.engines.tensor import FLOAT64, INT64, Tensor

NoDecay = Iterable[Parameter | str] | Callable[[Parameter], bool]


def _number(name: str, given: Any, below: float = math.inf) -> float:
    if not isinstance(given, numbers.Real | np.ndarray) or not 0 <= float(given) < below:
        bound = "finite" if below == math.inf else f"below {below}"
        raise GraphError(f"{name} must be a number, at least 0 and {bound}, not {given!r}")
    return float(given)


class Optimizer:
    """`max_grad_norm` scales all gradients together so that their norm is at most that; `.grad`
    stays as it is. `no_decay` exempts parameters from weight decay: it lists them or their names,
    or is a function that is true for them."""

    kernel: str

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float,
        weight_decay: float,
        max_grad_norm: float | None,
        no_decay: NoDecay,
        maximize: bool,
        own: tuple[float, float, float],
        moments: dict[str, bool],
    ) -> None:
        if isinstance(params, Parameter):
            raise GraphError("an optimizer takes a list of parameters, not a single one")
        self.params = list(params)
        if strays := [p for p in self.params if not isinstance(p, Parameter)]:
            raise GraphError(f"an optimizer takes Parameters, not {type(strays[0]).__name__}")
        if not self.params or len(set(self.params)) < len(self.params):
            raise GraphError("an optimizer needs at least one parameter, and each only once")
        self._clips = max_grad_norm is not None
        self._maximize = int(bool(maximize))
        exempt = self._exempt(no_decay)
        self._decays = {p: int(p not in exempt) for p in self.params}
        limit = _number("max_grad_norm", max_grad_norm) if self._clips else 0.0
        # In memory and not in the launch, so that a compiled step sees a new lr with no new plan.
        self._values = np.array(
            [_number("lr", lr), _number("weight_decay", weight_decay), limit, *own]
        )
        self.hyper = State.of(self._values, FLOAT64)
        self.steps: WeakSet[Any] = WeakSet()
        """The compiled steps that update through it."""
        self._fields = (*moments, "step")
        self.state: dict[Parameter, dict[str, State]] = {
            p: {name: State(p.shape, p.dtype) for name, used in moments.items() if used}
            | {"step": State((), INT64)}
            for p in self.params
        }

    def _exempt(self, no_decay: NoDecay) -> set[Parameter]:
        if callable(no_decay):
            return set(filter(no_decay, self.params))
        exempt = set()
        for item in [no_decay] if isinstance(no_decay, str | Parameter) else no_decay or ():
            if isinstance(item, Parameter):
                exempt.add(item)
            elif named := [p for p in self.params if p.name == item]:
                exempt.update(named)
            else:
                raise GraphError(f"no_decay lists {item!r}, but no parameter has that name")
        return exempt

    @property
    def lr(self) -> float:
        return float(self._values[0])

    @lr.setter
    def lr(self, lr: float) -> None:
        self._values[0] = _number("lr", lr)
        self.hyper.write(self._values)

    def moments(self) -> list[State]:
        """All of `state`, step counts included."""
        return [state for own in self.state.values() for state in own.values()]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for p in self.params:
            keep = not set_to_none and p.grad_state is not None
            p.grad = np.zeros(p.shape, p.dtype) if keep else None

    def step(self) -> None:
        """Updates every parameter that has a gradient: all of them, or none."""
        states = {p: p.grad_state for p in self.params if p.grad_state is not None}
        if states:
            engine = next(iter(states)).state.engine or default_engine()
            grads = {p: state.on(engine) for p, state in states.items()}
            engine.commit(self.updates(engine, engine, grads), [p.version for p in grads])

    def updates(
        self, engine: Engine, storage: Engine, grads: Mapping[Parameter, Tensor]
    ) -> list[Launch]:
        """The launches that apply contiguous gradients, one for each dtype. `engine` computes the
        norm now; `storage` holds the state, and differs only under the compiler's tracer."""
        params = [p for p in self.params if p in grads]
        squares = None
        if self._clips and params:
            squares = engine.empty((), FLOAT64, "gradient norm")
            engine.launch("sum_squares", (squares,), [grads[p] for p in params], ())
        launches = []
        for dtype in dict.fromkeys([p.state.tensor.dtype for p in params]):
            group = [p for p in params if p.state.tensor.dtype == dtype]
            outs = [
                state.on(storage) if state else None
                for p in group
                for state in (p.state, *map(self.state[p].get, self._fields))
            ]
            ins = [*[grads[p] for p in group], self.hyper.on(storage), squares]
            options = (self._maximize, *[self._decays[p] for p in group])
            launches.append(Launch(self.kernel, outs, ins, options, type(self).__name__))
        return launches


class SGD(Optimizer):
    kernel = "sgd"

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        no_decay: NoDecay = (),
    ) -> None:
        own = _number("momentum", momentum), _number("dampening", dampening), float(bool(nesterov))
        if nesterov and (momentum == 0 or dampening != 0):
            raise GraphError("nesterov needs a momentum above 0, and no dampening")
        moments = {"momentum_buffer": momentum != 0}
        super().__init__(params, lr, weight_decay, max_grad_norm, no_decay, maximize, own, moments)


class AdamW(Optimizer):
    kernel = "adamw"

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        no_decay: NoDecay = (),
    ) -> None:
        if np.shape(betas) != (2,):
            raise GraphError(f"betas must be a pair of numbers, not {betas!r}")
        own = _number("beta1", betas[0], 1), _number("beta2", betas[1], 1), _number("eps", eps)
        moments = {"exp_avg": True, "exp_avg_sq": True}
        super().__init__(params, lr, weight_decay, max_grad_norm, no_decay, maximize, own, moments)
