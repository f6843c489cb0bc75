"""Optimizers with PyTorch's arguments and arithmetic. A group's update is one fused launch."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakSet

import numpy as np

from graph.compile.update import UpdateReplays
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT64, INT64
from graph.engines.errors import GraphError
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor
from graph.engines.update_definitions import launch_now
from graph.ops.arguments import check_nonnegative
from graph.param_groups import Group, Params, given_groups

__all__ = ["SGD", "AdamW", "Optimizer"]

NoDecay = Iterable[Parameter | str] | Callable[[Parameter], bool]
_Settings = tuple[tuple[float, float, float], dict[str, bool]]


class Optimizer(ABC):
    """`params` lists parameters, or dicts that hold some as "params" beside options of their own.

    `max_grad_norm` scales all gradients together so that their norm is at most that; `.grad` stays
    as it is. `no_decay` exempts parameters from weight decay: it lists them or their names, or is
    a function that is true for them. `foreach`, `fused` and `capturable` change nothing.
    """

    kernel: str

    def __init__(
        self, params: Params, max_grad_norm: float | None, no_decay: NoDecay, **defaults: Any
    ) -> None:
        groups = [defaults | group for group in given_groups(params)]
        self.params: list[Parameter] = [p for group in groups for p in group["params"]]
        self._clips = max_grad_norm is not None
        limit = check_nonnegative(max_grad_norm, "max_grad_norm") if self._clips else 0.0
        exempt = self._exempt(no_decay)
        self._decays = {p: int(p not in exempt) for p in self.params}
        self.steps: WeakSet[Any] = WeakSet()
        """The compiled steps that update through it."""
        self.state: dict[Parameter, dict[str, State]] = {}
        self._replays = UpdateReplays()
        self._fields: list[tuple[str, ...]] = []
        checked = []
        for group in groups:
            if group["differentiable"]:
                raise GraphError("differentiable=True is not offered: an update has no gradient")
            own, moments = self._settings(group)
            decay = check_nonnegative(group["weight_decay"], "weight_decay")
            checked.append(Group(group, defaults, (decay, limit, *own)))
            self._fields.append((*moments, "step"))
            for p in group["params"]:
                self.state[p] = {
                    name: State(p.shape, p.dtype) for name, used in moments.items() if used
                } | {"step": State((), INT64)}
        self.param_groups = tuple(checked)
        """Each group's options by name. Its "lr" may change at any step."""
        choices = [(len(group["params"]), bool(group["maximize"])) for group in groups]
        self._choices = repr((self.kernel, self._clips, choices, *self._decays.values())).encode()

    @abstractmethod
    def _settings(self, group: Mapping[str, Any]) -> _Settings:
        """The kernel's own three numbers; and its moments in order, with whether each is kept."""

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
        """The learning rate that all groups share."""
        return self._shared_lr()

    @lr.setter
    def lr(self, lr: float) -> None:
        self._shared_lr()
        for group in self.param_groups:
            group["lr"] = lr

    def _shared_lr(self) -> float:
        rates = [group["lr"] for group in self.param_groups]
        if len(set(rates)) > 1:
            raise GraphError(
                f"the groups have different learning rates, {rates}: "
                'use opt.param_groups[i]["lr"] in place of opt.lr'
            )
        return rates[0]

    def moments(self) -> list[State]:
        """All of `state`, step counts included."""
        return [state for own in self.state.values() for state in own.values()]

    def hypers(self) -> list[State]:
        """The numbers that the kernel reads, for each group."""
        return [group.hyper for group in self.param_groups]

    def fingerprint(self) -> int:
        """Equal for optimizers that would make the same update from the same state."""
        return zlib.crc32(b"".join([self._choices, *(g.numbers.data for g in self.param_groups)]))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for p in self.params:
            if set_to_none:
                p.grad_state = None
            elif p.grad_state is not None:
                p.grad = np.zeros(p.shape, p.dtype)

    def step(self) -> None:
        """Updates every parameter that has a gradient: all of them, or none."""
        self._replays.step(self)

    def updates(
        self, engine: Engine, storage: Engine, grads: Mapping[Parameter, Tensor]
    ) -> list[Launch]:
        """The launches that apply contiguous gradients, one for each group and dtype. `engine`
        launches the norm at once. `storage` holds the state, and differs only under the tracer."""
        squares = None
        if self._clips and grads:
            squares = engine.memory.empty((), FLOAT64, "gradient norm")
            ordered = [grads[p] for p in self.params if p in grads]
            launch_now(engine, Launch("sum_squares", (squares,), ordered, (), "gradient norm"))
        launches = []
        for group, fields in zip(self.param_groups, self._fields):
            params = [p for p in group["params"] if p in grads]
            for dtype in dict.fromkeys([p.state.tensor.dtype for p in params]):
                alike = [p for p in params if p.state.tensor.dtype == dtype]
                outs = [
                    state.on(storage) if state else None
                    for p in alike
                    for state in (p.state, *map(self.state[p].get, fields))
                ]
                ins = [*[grads[p] for p in alike], group.hyper.on(storage), squares]
                options = (int(bool(group["maximize"])), *[self._decays[p] for p in alike])
                launches.append(Launch(self.kernel, outs, ins, options, type(self).__name__))
        return launches


class SGD(Optimizer):
    kernel = "sgd"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        no_decay: NoDecay = (),
    ) -> None:
        super().__init__(
            params,
            max_grad_norm,
            no_decay,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            differentiable=differentiable,
        )

    def _settings(self, group: Mapping[str, Any]) -> _Settings:
        momentum, dampening = (
            check_nonnegative(group[name], name) for name in ("momentum", "dampening")
        )
        if group["nesterov"] and (momentum == 0 or dampening != 0):
            raise GraphError("nesterov needs a momentum above 0, and no dampening")
        return (momentum, dampening, bool(group["nesterov"])), {"momentum_buffer": momentum != 0}


class AdamW(Optimizer):
    kernel = "adamw"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        no_decay: NoDecay = (),
    ) -> None:
        super().__init__(
            params,
            max_grad_norm,
            no_decay,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            differentiable=differentiable,
        )

    def _settings(self, group: Mapping[str, Any]) -> _Settings:
        if np.shape(betas := group["betas"]) != (2,):
            raise GraphError(f"betas must be a pair of numbers, not {betas!r}")
        beta1 = check_nonnegative(betas[0], "beta1", 1)
        beta2 = check_nonnegative(betas[1], "beta2", 1)
        if 1 in (beta1, beta2):
            raise GraphError(f"beta1 and beta2 must be below 1, not {betas!r}")
        moments = {"exp_avg": True, "exp_avg_sq": True, "max_exp_avg_sq": bool(group["amsgrad"])}
        return (beta1, beta2, check_nonnegative(group["eps"], "eps")), moments
