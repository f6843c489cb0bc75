"""RMSprop, Adagrad, SparseAdam and Muon, which have no fused kernel: their `update` is traced.

`foreach`, `fused` and `capturable` change nothing.
"""

from __future__ import annotations

from math import sqrt
from typing import Any

import numpy as np

from graph import ops
from graph.core.parameter import Parameter
from graph.core.value import Value
from graph.optim.arguments import NoDecay, check_muon, check_numbers, check_sparse_adam, options_in
from graph.optim.base import Optimizer, Values
from graph.optim.groups import Options, Params


def zeros(p: Parameter, **wanted: Any) -> dict[str, np.ndarray]:
    """Zeros for each name whose flag is true. They are broadcast views, which take no memory."""
    zero = np.broadcast_to(p.dtype.type(0), p.shape)
    return {name: zero for name, kept in wanted.items() if kept}


def decayed(p: Value, grad: Value, hyper: Options) -> Value:
    return (-grad if hyper["maximize"] else grad) + hyper["weight_decay"] * p


def lerp(start: Value, end: Value, weight: Value) -> Value:
    return start + weight * (end - start)


class RMSprop(Optimizer):
    _check_options = check_numbers("alpha", "eps", "weight_decay", "momentum")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        max_grad_norm: float | None = None,
        no_decay: NoDecay = (),
    ) -> None:
        super().__init__(params, max_grad_norm, no_decay, defaults=options_in(locals()))

    def init_state(self, p: Parameter) -> dict[str, np.ndarray]:
        own = self.group_of(p)
        return zeros(p, square_avg=True, momentum_buffer=own["momentum"], grad_avg=own["centered"])

    def update(self, p: Any, grad: Any, state: Values, hyper: Options) -> tuple[Value, Values]:
        grad, alpha = decayed(p, grad, hyper), hyper["alpha"]
        v = state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * grad * grad
        if "grad_avg" in state:
            mean = state["grad_avg"] = lerp(state["grad_avg"], grad, 1 - alpha)
            v = v - mean * mean
        move = grad / (ops.sqrt(v) + hyper["eps"])
        if "momentum_buffer" in state:
            move = state["momentum_buffer"] = hyper["momentum"] * state["momentum_buffer"] + move
        return p - hyper["lr"] * move, state


class Adagrad(Optimizer):
    _check_options = check_numbers("lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        no_decay: NoDecay = (),
    ) -> None:
        super().__init__(params, max_grad_norm, no_decay, defaults=options_in(locals()))

    def init_state(self, p: Parameter) -> dict[str, np.ndarray]:
        return {"sum": np.full(p.shape, self.group_of(p)["initial_accumulator_value"], p.dtype)}

    def update(self, p: Any, grad: Any, state: Values, hyper: Options) -> tuple[Value, Values]:
        grad = decayed(p, grad, hyper)
        lr = hyper["lr"] / (1 + (hyper["step"] - 1) * hyper["lr_decay"])
        total = state["sum"] = state["sum"] + grad * grad
        return p - lr * (grad / (ops.sqrt(total) + hyper["eps"])), state


class SparseAdam(Optimizer):
    """For the tables of embeddings. Only the rows that were looked up move, and their moments, even
    if their gradient is zero. Any other use of a table is an error, so give the other parameters to
    a second optimizer, as in `g.compile([sparse_adam, adam])`.

    A compiled step makes no dense gradient, unless it has `accumulate`, `weight` or `comm`, or it
    takes the norm of the gradients on an engine other than the native one. In `.grad`, -0.0 marks
    the rows that were not looked up, so clear it with `zero_grad`, and never by writing zeros.
    """

    _check_options = check_sparse_adam

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, max_grad_norm, defaults=options_in(locals()))

    def takes_rows(self, p: Parameter) -> bool:
        return not self._overrides(SparseAdam)

    def _is_lazy(self, p: Parameter) -> bool:
        return True

    def init_state(self, p: Parameter) -> dict[str, np.ndarray]:
        return zeros(p, exp_avg=True, exp_avg_sq=True)

    def update(self, p: Any, grad: Any, state: Values, hyper: Options) -> tuple[Value, Values]:
        (beta1, beta2), step = hyper["betas"], hyper["step"]
        size = hyper["lr"] * ops.sqrt(1 - beta2**step) / (1 - beta1**step)
        grad = -grad if hyper["maximize"] else grad
        m = state["exp_avg"] = lerp(state["exp_avg"], grad, 1 - beta1)
        v = state["exp_avg_sq"] = lerp(state["exp_avg_sq"], grad * grad, 1 - beta2)
        return p - size * (m / (ops.sqrt(v) + hyper["eps"])), state


class Muon(Optimizer):
    """For matrices. It orthogonalises in float32 or float64, where PyTorch uses bfloat16."""

    _check_options = check_muon

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        max_grad_norm: float | None = None,
        no_decay: NoDecay = (),
    ) -> None:
        super().__init__(params, max_grad_norm, no_decay, defaults=options_in(locals()))

    def init_state(self, p: Parameter) -> dict[str, np.ndarray]:
        return zeros(p, momentum_buffer=True)

    def update(self, p: Any, grad: Any, state: Values, hyper: Options) -> tuple[Value, Values]:
        lr, momentum, (rows, columns) = hyper["lr"], hyper["momentum"], p.shape
        x = state["momentum_buffer"] = lerp(state["momentum_buffer"], grad, 1 - momentum)
        x = lerp(grad, x, momentum) if hyper["nesterov"] else x
        x = x / ops.maximum(ops.sqrt(ops.sum(x * x)), hyper["eps"])
        a, b, c = hyper["ns_coefficients"]
        for _ in range(hyper["ns_steps"]):  # Newton-Schulz, on the smaller Gram matrix
            gram = x.T @ x if rows > columns else x @ x.T
            polynomial = b * gram + c * (gram @ gram)
            x = a * x + (x @ polynomial if rows > columns else polynomial @ x)
        if hyper["adjust_lr_fn"] == "match_rms_adamw":
            ratio = 0.2 * sqrt(max(rows, columns))
        else:
            ratio = sqrt(max(1, rows / max(columns, 1)))
        return p * (1 - lr * hyper["weight_decay"]) - lr * ratio * x, state
