"""SGD, Adam and AdamW, which update a whole group in one launch of a fused kernel."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graph import ops
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.core.value import Value
from graph.engines.base import Engine
from graph.engines.dtypes import is_narrow, widened
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor
from graph.optim.arguments import NoDecay, check_adam, check_adamw, check_sgd, options_in
from graph.optim.base import Gradients, Optimizer, TensorOf, Values
from graph.optim.groups import Group, Options, Params
from graph.optim.state import MASTER
from graph.optim.unfused import decayed, lerp, zeros


class Fused(Optimizer):
    """`update` is the definition of its kernel, and runs on an engine that lacks that. It also runs
    for a subclass that overrides `update` or `init_state`."""

    _fields: tuple[str, ...]
    """The state that the kernel takes, in order."""

    @staticmethod
    @abstractmethod
    def _own_numbers(options: Options) -> tuple[float, float, float]:
        """The last three of the kernel's `hyper`."""

    def _flags(self, group: Group) -> tuple[bool, ...]:
        """The kernel's flags that hold for a whole group."""
        group.assume("maximize", bool)
        return (bool(group["maximize"]),)

    def _is_overridden(self) -> bool:
        return self._overrides(next(kind for kind in type(self).__mro__ if "kernel" in vars(kind)))

    def _apply_rule(
        self,
        engine: Engine,
        storage: Engine,
        grads: Gradients,
        squares: Tensor | None,
        at: TensorOf,
    ) -> list[Launch]:
        if self._is_overridden():
            return super()._apply_rule(engine, storage, grads, squares, at)
        if not all(engine.supports(self.kernel, widened(p.dtype)) for p in grads):
            defined = super()._apply_rule(engine, storage, grads, squares, at)
            return [replace(it, definition=self.kernel) for it in defined]
        launches = []
        numbers = partial(_hyper, self._own_numbers)
        for group in self.param_groups:
            params = [p for p in group["params"] if p in grads]
            shared = self._flags(group)
            for dtype in dict.fromkeys([widened(p.dtype) for p in params]):
                alike = [p for p in params if widened(p.dtype) == dtype]
                outs = [at(it) if it else None for p in alike for it in self._outputs(p)]
                ins = [*[grads[p] for p in alike], group.vector(numbers, storage), squares]
                flags = *shared, *[p not in group["no_decay"] for p in alike]
                label = type(self).__name__
                launches.append(Launch(self.kernel, outs, ins, tuple(map(int, flags)), label))
        return launches

    def _outputs(self, p: Parameter) -> list[State | None]:
        """The kernel's outputs for one parameter."""
        own = self._ensure_state(p)
        return [p.state, own[MASTER] if is_narrow(p.dtype) else None, *map(own.get, self._fields)]


def _hyper(own_numbers: Any, options: Options) -> tuple[float, ...]:
    max_norm = options["max_grad_norm"] or 0.0
    return options["lr"], options["weight_decay"], max_norm, *own_numbers(options)


class SGD(Fused):
    """PyTorch's SGD. With no momentum, weight decay or `maximize`, a compiled step updates only the
    rows of a table that `embedding` looked up, under the conditions that `SparseAdam` gives."""

    kernel = "sgd"
    _fields = "momentum_buffer", "step"
    _check_options = check_sgd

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
        super().__init__(params, max_grad_norm, no_decay, defaults=options_in(locals()))

    @staticmethod
    def _own_numbers(options: Options) -> tuple[float, float, float]:
        return options["momentum"], options["dampening"], bool(options["nesterov"])

    def takes_rows(self, p: Parameter) -> bool:
        """Momentum and weight decay move rows that have no gradient. So does `maximize`: it makes a
        gradient of -0.0, which turns a weight of -0.0 into 0."""
        group = self._groups[p]
        moving = ["momentum", "maximize", *["weight_decay"] * (p not in group["no_decay"])]
        for name in moving:
            group.assume(name, bool)
        return not (any(group[name] for name in moving) or p.marks_rows or self._is_overridden())

    def init_state(self, p: Parameter) -> dict[str, np.ndarray]:
        return zeros(p, momentum_buffer=self.group_of(p)["momentum"])

    def update(self, p: Any, grad: Any, state: Values, hyper: Options) -> tuple[Value, Values]:
        grad, momentum = decayed(p, grad, hyper), hyper["momentum"]
        if "momentum_buffer" in state:
            blended = momentum * state["momentum_buffer"] + (1 - hyper["dampening"]) * grad
            velocity = state["momentum_buffer"] = ops.where(hyper["step"] == 1, grad, blended)
            grad = grad + momentum * velocity if hyper["nesterov"] else velocity
        return p - hyper["lr"] * grad, state


class Adam(Fused):
    kernel = "adamw"
    _fields = "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"
    _check_options = check_adam

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        no_decay: NoDecay = (),
    ) -> None:
        super().__init__(params, max_grad_norm, no_decay, defaults=options_in(locals()))

    @staticmethod
    def _own_numbers(options: Options) -> tuple[float, float, float]:
        return *options["betas"], options["eps"]

    def _flags(self, group: Group) -> tuple[bool, ...]:
        group.assume("decoupled_weight_decay", bool)
        return *super()._flags(group), not group.get("decoupled_weight_decay", True)

    def init_state(self, p: Parameter) -> dict[str, np.ndarray]:
        return zeros(p, exp_avg=True, exp_avg_sq=True, max_exp_avg_sq=self.group_of(p)["amsgrad"])

    def update(self, p: Any, grad: Any, state: Values, hyper: Options) -> tuple[Value, Values]:
        lr, (beta1, beta2), step = hyper["lr"], hyper["betas"], hyper["step"]
        if hyper.get("decoupled_weight_decay", True):  # AdamW has no such option
            p, grad = p * (1 - lr * hyper["weight_decay"]), -grad if hyper["maximize"] else grad
        else:
            grad = decayed(p, grad, hyper)
        m = state["exp_avg"] = lerp(state["exp_avg"], grad, 1 - beta1)
        v = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
        if "max_exp_avg_sq" in state:
            v = state["max_exp_avg_sq"] = ops.maximum(state["max_exp_avg_sq"], v)
        denominator = ops.sqrt(v) * ops.rsqrt(1 - beta2**step) + hyper["eps"]
        return p - lr / (1 - beta1**step) * (m / denominator), state


class AdamW(Adam):
    _check_options = check_adamw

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
        Optimizer.__init__(self, params, max_grad_norm, no_decay, defaults=options_in(locals()))
