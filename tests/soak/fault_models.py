"""Small models, each for one path of the product. A model takes `x` of shape (rows, WIDTH), `ids`
of shape (rows,), and `trap`, which adds a node that can fail. It gives its loss and its updates."""

import numpy as np
from support import heads

from graph import Parameter, checkpoint, nn, ops, scan

WIDTH = 4


def _linear(seed, inputs=WIDTH, outputs=WIDTH, **options):
    return nn.Linear(inputs, outputs, rng=np.random.default_rng(seed), **options)


def _table(*shape):
    return Parameter(np.random.default_rng(0).normal(size=shape).astype("float32"))


def layers(x, ids, trap, dtype="float32"):
    """It has a mask and running statistics."""
    h = trap(ops.dropout(_linear(0, dtype=dtype)(x.astype(dtype)), 0.2))
    h = trap(ops.relu(nn.BatchNorm1d(WIDTH, dtype=dtype)(h)))
    return ops.cross_entropy(_linear(1, dtype=dtype)(h), ids), None


def narrow(x, ids, trap):
    return layers(x, ids, trap, "bfloat16")


def checkpoints(x, ids, trap):
    def inner(h):
        return trap(nn.BatchNorm1d(WIDTH)(h))

    h = checkpoint(lambda x: ops.dropout(checkpoint(inner, _linear(0)(x)), 0.2), x)
    return ops.cross_entropy(h, ids), None


def deep(x, ids, trap):
    """Its saves are most of its memory, so that a budget has them recomputed."""
    h = _linear(0, WIDTH, 512)(x)
    for _ in range(5):
        h = ops.sin(h)
    return trap(h.mean()), None


def scans(x, ids, trap):
    """One body is replayed in C, and the other calls Python."""
    layer = _linear(0)
    last, ys = scan(lambda h, x: (ops.tanh(layer(h) + x),) * 2, x[:1], x)
    last, _ = scan(lambda h, y: (trap(h * y), None), last, ys[:2])
    return last.sum(), None


def recurrent(x, ids, trap):
    rng = np.random.default_rng(0)
    h, _ = nn.LSTM(WIDTH, WIDTH, rng=rng)(x[:, None])
    return nn.GRU(WIDTH, WIDTH, rng=rng)(trap(h))[0].sum(), None


def second_derivatives(x, ids, trap):
    slope = ops.grad(trap(ops.tanh(_linear(0)(x))), x)
    return (slope * slope).mean(), None


def normalised(x, ids, trap):
    """An engine with only the primitives runs the definition of its norm, and of its update."""
    return trap(ops.layer_norm(_linear(0)(x))).max(), None


def cached(x, ids, trap):
    """A cache that is written in place, its position, and an average of a weight."""
    layer, cache, position = _linear(0), nn.Buffer(np.zeros((4, WIDTH), "float32")), nn.Buffer(0)
    average = nn.Buffer(np.zeros((WIDTH, WIDTH), "float32"))
    new = ops.update_slice(cache, layer(x[:2]), position)
    updates = {cache: new, position: (position + 1) % 3, average: (average + layer.weight) / 2}
    return ops.cross_entropy(trap(x @ ops.tanh(new)), ids), updates


def long_head(x, ids, trap):
    return ops.cross_entropy(_linear(1, WIDTH, heads.CLASSES)(trap(_linear(0)(x))), ids), None


def large_layers(x, ids, trap):
    """Its gradients fill several buckets, so updates start during backward."""
    h = _linear(0, WIDTH, 272)(x)
    for seed in 1, 2:
        h = _linear(seed, 272, 272)(ops.tanh(h))
    return ops.cross_entropy(trap(h), ids), None


def long_table(x, ids, trap):
    return trap(ops.embedding(ids, _table(900, WIDTH)) * x).sum(), None
