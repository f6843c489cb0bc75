"""A small model in which every kind of state changes, for steps that update during backward."""

from itertools import dropwhile

import numpy as np

from graph import Parameter, nn, ops
from graph.engines.launch import Phase

from .models import builder

VOCABULARY, WIDTH = 11, 8


def busy_model(engine="native", dtype="float32", wrap=lambda layer, x: layer(x), first=None):
    """It has a tied table, running statistics, a mask, a queue, and an average of a weight.
    `first` makes a custom node that comes before the layers."""
    b, rng = builder(engine), np.random.default_rng(0)
    table = Parameter(rng.normal(size=(VOCABULARY, WIDTH)).astype(dtype), "table")
    layers = [nn.Linear(WIDTH, WIDTH, dtype=dtype, rng=rng) for _ in range(3)]
    average = Parameter(np.zeros((WIDTH, WIDTH), dtype), requires_grad=False)
    queue = Parameter(np.zeros((9, WIDTH), dtype), requires_grad=False)
    h = wrap(lambda ids: ops.embedding(ids // 2, table), b.input("x"))
    h = b.add(first(), h) if first else h
    for layer in layers:
        h = wrap(lambda h, layer=layer: ops.dropout(ops.tanh(layer(h)), 0.2), h)
    h = nn.BatchNorm1d(WIDTH, dtype=dtype)(h)
    updates = {average: (average + layers[2].weight) / 2, queue: ops.update_slice(queue, h, 1)}
    return b.build(ops.cross_entropy(ops.linear(h, table), b.input("y")), updates=updates)


def ids(seed):
    x, y = np.random.default_rng(seed).integers(0, VOCABULARY, (2, 6))
    return {"x": x, "y": y}


def state_of(g, opts):
    own, moments = g.schedule.parameters.values(), [it for opt in opts for it in opt.moments()]
    return [it.read() for it in (*[p.state for p in own], g.rng, *moments)]


def after_first_update(step):
    """The launches of backward that follow a write to state."""
    code = dropwhile(lambda it: it.phase is not Phase.UPDATE, step.plan.trace.instructions)
    return [it for it in code if it.phase is Phase.BACKWARD]


def updates_early(step):
    """Whether a weight is updated before the last matrix product of backward."""
    code, trained = step.plan.trace.instructions, step._group.optimizer.params
    memory = {p.state.tensor.buffer for p in trained}
    code = dropwhile(lambda it: not any(t and t.buffer in memory for t in it.outs), code)
    return any(it.kernel == "matmul" and it.phase is Phase.BACKWARD for it in code)
