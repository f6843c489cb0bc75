"""Optimizers as users write them."""

from functools import partial

import numpy as np
import pytest
from support.models import assert_same_bits, builder

from graph import Parameter, ops, optim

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


KINDS = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9, weight_decay=0.1, max_grad_norm=1.0),
    "adamw": optim.AdamW,
    "amsgrad": partial(optim.Adam, amsgrad=True, weight_decay=0.1, max_grad_norm=1.0),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "adagrad": partial(optim.Adagrad, initial_accumulator_value=0.1),
    "muon": partial(optim.Muon, ns_steps=1),
    "lion": Lion,
    "factored": partial(Factored, max_grad_norm=1.0),
}


def narrow(seed, shape):
    return np.random.default_rng(seed).normal(size=shape).astype("bfloat16")


def follows_float32(kind, compiled, engine):
    """In a group of mixed dtypes, a bfloat16 parameter's master and moments have the bits that a
    float32 parameter and its moments would have, and the parameter is the master rounded."""
    shapes, opts = [(7, 43), (2, 3)], []
    for dtypes in ("bfloat16", "float32"), ("float32", "float32"):
        params = [Parameter(narrow(0, shape).astype(it)) for shape, it in zip(shapes, dtypes)]
        opts.append(kind(params, lr=1e-3))
        step = linear(opts[-1], compiled, engine)
        for i in range(3):
            step(*[narrow(1 + i, shape) for shape in shapes])
    (p, *_), (found, expected) = opts[0].params, map(everything, opts)
    master = opts[0].state[p]["float32_master"]
    del found[len(shapes) + opts[0].moments().index(master)]
    assert_same_bits([master.read(), *found[1:]], expected)
    assert_same_bits(found[0], expected[0].astype("bfloat16"))
