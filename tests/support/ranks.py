"""Training runs over ranks, beside the one process whose bits they must have."""

from itertools import pairwise

import numpy as np
from support.models import assert_same_bits, builder
from support.optimizers import everything

from graph import Node, nn, ops, optim


def model(dtype="float32", engine="native", weighted=False, **options):
    """A graph with dropout, and a step that clips. Its 66 weights do not divide among 4 ranks."""
    b, rng = builder(engine), np.random.default_rng(0)
    first, second = [nn.Linear(*it, dtype=dtype, rng=rng) for it in [(5, 7), (7, 3)]]
    y = b.input("y")
    loss = ops.cross_entropy(second(ops.dropout(ops.tanh(first(b.input("x", dtype))), 0.25)), y)
    g = b.build(loss)
    opt = optim.AdamW(g.parameters(), 0.01, max_grad_norm=0.1)
    return g, g.compile(opt, weight=y.shape[0] if weighted else None, **options)


class Hook(Node):
    """Passes a value on, and calls a function in its backward."""

    def __init__(self, action):
        self.action = action

    def forward(self, x):
        return x

    def backward(self, grad, x):
        self.action()
        return (grad,)

    def infer(self, x):
        return x.shape, x.dtype


def layers(action=None, engine="native", width=8):
    """Four layers for `batch`. `action` is called just before the backward of the first."""
    b, rng = builder(engine), np.random.default_rng(0)
    first, *others = [nn.Linear(*it, rng=rng) for it in pairwise([5, width, width, width, 3])]
    hidden = first(b.input("x", "float32"))
    hidden = b.add(Hook(action), hidden) if action else hidden
    for layer in others:
        hidden = layer(ops.tanh(hidden))
    return b.build(ops.cross_entropy(hidden, b.input("y")))


def batch(call):
    rng, rows = np.random.default_rng(call), 3 + call % 2
    return {"x": rng.normal(size=(rows, 5)), "y": rng.integers(0, 3, rows)}


def outcome(g, step):
    return [*everything(step.optimizer), g.rng.read(), np.array([step.grad_norm, step.skipped])]


def assert_equals_accumulation(comm, rank, size, batch=batch, **options):
    (g, step), (alone, whole) = model(comm=comm, **options), model(accumulate=size, **options)
    for update in range(3):
        losses = [whole(**batch(update * size + turn)) for turn in range(size)]
        assert step(**batch(update * size + rank)).tobytes() == losses[rank].tobytes()
    assert_same_bits(outcome(g, step), outcome(alone, whole))
    return step
