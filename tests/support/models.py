"""Small graphs, and the ways of comparing runs, that many tests share."""

from types import FunctionType

import numpy as np
from gpt import GPT, Config

from arena import Arena
from graph import Builder, Node, nn, ops
from graph.engines import ENGINES


def builder(engine="native", seed=0, capacity=None):
    """`engine` may also be a function that makes a Builder, for an arena of its own choice."""
    if isinstance(engine, FunctionType):
        return engine(seed)
    device = ENGINES[engine].device if engine in ENGINES else "cpu"
    capacity = capacity or {"cuda": "64MiB", "wgpu": "16MiB"}.get(device)
    return Builder(Arena(capacity, device=device, poison=True), engine, seed)


def tiny_gpt(engine="native", **changes):
    config = {"vocabulary": 19, "context": 12, "width": 24, "layers": 2, "heads": 3} | changes
    b = builder(engine)
    return b.build(ops.cross_entropy(GPT(Config(**config))(b.input("x")), b.input("y")))


def tokens(seed, batch=3, time=9, vocabulary=19):
    x, y = np.random.default_rng(seed).integers(0, vocabulary, (2, batch, time))
    return {"x": x, "y": y}


def tiny_mlp(middle=None, engine="native"):
    """`middle` makes a custom node for the hidden layer."""
    b, rng = builder(engine), np.random.default_rng(0)
    hidden = ops.tanh(nn.Linear(5, 7, name="first", rng=rng)(b.input("x")))
    hidden = b.add(middle(), hidden) if middle else hidden
    logits = nn.Linear(7, 3, name="second", rng=rng)(hidden)
    return b.build(ops.cross_entropy(logits, b.input("y")))


def rows(seed, batch=4):
    rng = np.random.default_rng(seed)
    return {"x": rng.normal(size=(batch, 5)).astype("float32"), "y": rng.integers(0, 3, batch)}


def tiny_cnn(wrap=lambda stage, x: stage(x), engine="native", dtype="float32", **norm_options):
    """Three stages of convolution and batch norm, each called through `wrap`."""
    b, rng = builder(engine), np.random.default_rng(0)
    x = b.input("x")
    for i in range(3):
        conv = nn.Conv2d(4, 4, 3, padding=1, bias=False, name=f"conv{i}", dtype=dtype, rng=rng)
        norm = nn.BatchNorm2d(4, name=f"norm{i}", dtype=dtype, **norm_options)
        x = wrap(lambda x, conv=conv, norm=norm: ops.relu(norm(conv(x))), x)
    return b.build(ops.cross_entropy(x.mean(axis=(2, 3)), b.input("y")))


def images(seed, batch=6, side=7, dtype="float32"):
    rng = np.random.default_rng(seed)
    x = rng.normal(1, 2, (batch, 4, side, side)).astype(dtype)
    return {"x": x, "y": rng.integers(0, 4, batch)}


class Cube(Node):
    def forward(self, x):
        square = np.multiply(x, x, out=self.empty(x.shape, x.dtype))
        self.save_for_backward(square)
        return square * x

    def backward(self, grad, x):
        (square,) = self.saved
        return (3 * square * grad,)

    def infer(self, x):
        return x.shape, x.dtype


def uncompiled_step(g, opt):
    def step(**inputs):
        opt.zero_grad()
        outputs = g.forward(**inputs)
        g.backward()
        opt.step()
        return outputs

    return step


def weights(g):
    return [p.data.copy() for p in g.schedule.parameters.values()]


def statistics(g):
    return [p.data.copy() for p in g.schedule.parameters.values() if "running" in p.name]


def grads(g):
    return [p.grad for p in g.parameters()]


def assert_same_bits(actual, expected):
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same_bits(*pair)
    else:
        assert not np.isnan(expected).any()
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.tobytes() == expected.tobytes()


def assert_clean(arena):
    arena.check()
    assert arena.stats().pinned_bytes == 0
    assert arena.stats().deferred_bytes == 0
