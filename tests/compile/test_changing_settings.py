"""A plan runs on the threads and instruction set that its key names, whatever happens meanwhile."""

import numpy as np
import pytest
from support.meddling import MOMENTS, meddling
from support.models import assert_same_bits, builder, weights

from graph import Parameter, ops, optim, scan

X = np.random.default_rng(0).normal(size=(2, 128, 64)).astype("float32")


def attended(x):
    return ops.attention(*[x[None]] * 3, 2)[0]


class Attending(optim.Optimizer):
    """Its update needs scratch."""

    def __init__(self, params):
        super().__init__(params, defaults={"lr": 1e-3})

    def update(self, p, grad, state, hyper):
        return p - hyper["lr"] * attended(grad), {}


def train(compiled, looped, moment):
    b, w = builder(), Parameter(X[0, :64] / 8)
    y = ops.attention(*[b.input("x") @ w.T] * 3, 2)
    if looped:
        y = scan(lambda h, x: (attended(h @ w.T + x),) * 2, y[0], y)[0]
    g, opt, results = b.build(ops.square(y).mean()), Attending([w]), []
    step = g.compile(opt, accumulate=2)
    calls = (
        [lambda: step(X), step.flush] if compiled else [lambda: g.forward(X), g.backward, opt.step]
    )
    for turn in range(4):
        for call in calls:
            # The first round of uncompiled calls is walked, and so follows any change at once.
            with meddling(moment if turn == int(not compiled) else None):
                results.append(call())
    return [*results[:: len(calls)], *weights(g)]


@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("moment", MOMENTS)
def test_settings_change_while_a_plan_is_made(moment, compiled, looped):
    assert_same_bits(train(compiled, looped, moment), train(compiled, looped, None))
