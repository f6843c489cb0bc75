"""Optimizers as users write them."""

import numpy as np
import pytest
from support.models import builder

from graph import ops, optim

COMPILED = pytest.mark.parametrize("compiled", [False, True], ids=["step", "compiled"])


class Lion(optim.Optimizer):
    def __init__(self, params, lr=1e-4, beta=0.9, **common):
        super().__init__(params, defaults={"lr": lr, "beta": beta}, **common)

    def init_state(self, p):
        return {"m": np.zeros(p.shape, p.dtype)}

    def update(self, p, grad, state, hyper):
        m = hyper["beta"] * state["m"] + (1 - hyper["beta"]) * grad
        return p - hyper["lr"] * ops.sign(m), {"m": m}


class Factored(optim.Optimizer):
    """Its state has every dtype, and shapes that are not the parameter's."""

    def __init__(self, params, lr=0.01, betas=(0.5, 0.9), weight_decay=0.1, **common):
        super().__init__(params, lr=lr, betas=betas, weight_decay=weight_decay, **common)

    def init_state(self, p):
        rows, flips = np.ones((*p.shape[:-1], 1)), np.zeros(p.shape, int)
        return {"rows": rows, "rising": np.zeros(p.shape, bool), "flips": flips, "norm": 1.0}

    def update(self, p, grad, state, hyper):
        first, second = hyper["betas"]
        rows = second * state["rows"] + (1 - second) * (grad * grad).mean(-1, keepdims=True)
        flips = state["flips"] + ((grad > 0) != state["rising"])
        norm = first * state["norm"] + (1 - first) * ops.sqrt((grad * grad).sum())
        move = grad / ops.sqrt(rows) / (1 + flips) / norm + hyper["weight_decay"] * p
        new = {"rows": rows, "rising": grad > 0, "flips": flips, "norm": norm}
        return p - hyper["lr"] / ops.sqrt(hyper["step"]) * move, new


def made(update, init_state=lambda p: {}, params=(), **options):
    """An optimizer from two functions."""
    methods = {"update": staticmethod(update), "init_state": staticmethod(init_state)}
    return type("Mine", (optim.Optimizer,), methods)(params, **options)


def linear(opts, compiled, engine="native", **options):
    """A step whose arguments are the gradients of the parameters."""
    opts = opts if isinstance(opts, list) else [opts]
    b, params = builder(engine), [p for opt in opts for p in opt.params]
    g = b.build(sum(ops.sum(p * b.input(f"x{i}")) for i, p in enumerate(params)))
    if compiled:
        return g.compile(opts, **options)

    def step(*grads):
        g.forward(*grads)
        g.backward()
        for opt in opts:
            opt.step()
            opt.zero_grad()

    return step


def everything(opts):
    """The parameters and all state of one optimizer or several."""
    opts = opts if isinstance(opts, list) else [opts]
    return [
        state.read() for opt in opts for state in (*(p.state for p in opt.params), *opt.moments())
    ]
