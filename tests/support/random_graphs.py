"""Seeded random graphs: chains, fan-out, views, broadcasts, checkpoints and custom nodes."""

import numpy as np
from support.models import Cube, builder

from graph import Node, Parameter, checkpoint, ops


class KeepsItsInput(Node):
    """Saves the very array that it was given, where the graph would not have kept it."""

    needs_inputs = False

    def forward(self, x):
        self.save_for_backward(x)
        return np.sin(x)

    def backward(self, grad, _):
        return (grad * np.cos(self.saved[0]),)

    def infer(self, x):
        return x


class _Grower:
    """Every value has shape (batch, time, width), so that any move can follow any other."""

    def __init__(self, b, rng, width, dtype):
        self.b, self.rng, self.width, self.dtype = b, rng, width, dtype

    def parameter(self, *shape):
        data = self.rng.normal(size=shape) / np.sqrt(shape[-1])
        return Parameter(data.astype(self.dtype), requires_grad=self.rng.random() < 0.85)

    def sliced_attention(self, x):
        w = self.width
        qkv = ops.linear(x, self.parameter(3 * w, w))
        q, k, v = qkv[..., :w], qkv[..., w : 2 * w], qkv[..., 2 * w :]
        return ops.attention(q, k, v, 1, causal=self.rng.random() < 0.5, dropout_p=0.1)

    def grow(self, values, moves, depth=0):
        w, p, rng = self.width, self.parameter, self.rng
        choices = [
            lambda x, y: x + y,
            lambda x, y: x * ops.tanh(y),
            lambda x, y: (x - y) / (y * y + 1.5),
            lambda x, y: ops.where(x > 0.125, x, 0.5 * y),
            lambda x, y: ops.gelu(x * p(w) + 0.25, ["none", "tanh"][rng.integers(2)]),
            lambda x, y: ops.relu(ops.linear(x, p(w, w), p(w))) + y,
            lambda x, y: ops.sigmoid(x @ p(w, w).T),
            lambda x, y: ops.softmax(x @ ops.swapaxes(y, 1, 2)) @ x,
            lambda x, y: ops.layer_norm(x + p(w), p(w), p(w)),
            lambda x, y: ops.dropout(x, 0.25),
            lambda x, y: x - ops.mean(y, axis=int(rng.integers(3)), keepdims=True),
            lambda x, y: x[:, ::-1] + y[:1, :, -1:],
            lambda x, y: ops.tanh(x.transpose(2, 0, 1)).transpose(1, 2, 0),
            lambda x, y: (x.reshape(-1, w) * p(w)).reshape(x.shape[0], -1, w) + y,
            lambda x, y: ops.stop_gradient(x) * 0.5 + y / y.shape[1],
            lambda x, y: (x.astype("float64") * 0.3).astype(self.dtype),
            lambda x, y: self.sliced_attention(x),
            lambda x, y: self.b.add(Cube(), ops.tanh(x)),
            lambda x, y: self.b.add(KeepsItsInput(), x * 1.5),
        ]
        if depth < 2:
            choices += [lambda x, y: checkpoint(self.grow, [y, x], 3, depth + 1)] * 2
        for _ in range(moves):
            move = choices[rng.integers(len(choices))]
            values.append(move(values[-1], values[rng.integers(len(values))]))
        return values[-1]


def random_graph(seed, engine="native", dtype=None):
    """The graph, whose outputs are a loss and two intermediates, and a maker of its batches."""
    rng = np.random.default_rng(seed)
    width, drawn = int(rng.choice([3, 8, 17, 40])), ["float32", "float64"][rng.random() < 0.25]
    dtype = dtype or drawn
    b = builder(engine, seed)
    grower = _Grower(b, rng, width, dtype)
    values = [b.input("x") + Parameter(rng.normal(size=width).astype(dtype))]
    last = grower.grow(values, int(rng.integers(3, 16)))
    loss = ops.mean(last * last) + ops.mean(values[rng.integers(len(values))] * values[0])

    def batch():
        x = rng.normal(size=(rng.choice([1, 4]), 2 * rng.choice([1, 5, 30]), width)).astype(dtype)
        layouts = [x[:, ::2], x[:, ::-2], np.asfortranarray(x[:, ::2]), x[:, ::2].copy()]
        return {"x": layouts[rng.integers(4)]}

    return b.build(loss, last, values[rng.integers(len(values))]), batch
