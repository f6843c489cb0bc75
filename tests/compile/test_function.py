"""A graph as a differentiable function of its caller's memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graph
from arena import Arena, ArenaExhausted
from graph import Builder, GraphError, Node, ops
from graph.compile.function import FunctionPlan, Layout
from graph.core.leaves import Input
from graph.engines.native import NativeEngine


class Cube(Node):
    needs_inputs = False

    def forward(self, x):
        square = self.empty(x.shape, x.dtype)
        square[...] = x * x
        self.save_for_backward(square, x)
        return square * x

    def backward(self, grad, _):
        square, x = self.saved
        return grad * (2 * square + x * x)

    def infer(self, x):
        return x


def plain(x, w):
    hidden = ops.tanh(x @ w)
    return hidden, (hidden * hidden).sum(), ops.exp(x).T


def custom(x, w):
    return Builder().add(Cube(), x) @ w, Builder().add(Cube(), x @ w)


def checkpointed(x, w):
    return graph.checkpoint(plain, x, w)


def looped(x, w):
    return graph.scan(lambda h, row: (ops.tanh(h @ w + row),) * 2, x[0], x)


def looped_custom(x, w):
    return graph.scan(lambda h, row: (ops.tanh(Builder().add(Cube(), h) @ w + row), h), x[0], x)


def repeated(x, w):
    return x, x + w[0], x, x[:0]


FUNCTIONS = [plain, custom, checkpointed, looped, looped_custom, repeated]


def layout_of(array):
    return Layout(array.shape, tuple(s // array.itemsize for s in array.strides), array.dtype)


def addresses(*arrays):
    return [array.ctypes.data for array in arrays]


def draw(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(3, 10))[:, ::2].T, rng.normal(size=(3, 3))


def walked(function, inputs, cotangents=None):
    """The outputs, or the inputs' gradients, from the walker."""
    builder = Builder()
    outputs = function(*[builder.input(name, requires_grad=True) for name in "xw"])
    if cotangents is None:
        return builder.build(*outputs).forward(*inputs)
    g = builder.build(sum((y * c).sum() for y, c in zip(outputs, cotangents) if c is not None))
    g.forward(*inputs)
    return g.backward()


class Function:
    def __init__(self, function, arena=None, wanted=(0, 1)):
        self.arena = arena or Arena(poison=True)
        leaves, inputs = [Input("x"), Input("w")], draw(0)
        self.examples = [np.array(it, order="F") for it in walked(function, inputs)]
        self.plan = FunctionPlan(
            NativeEngine(self.arena),
            list(zip(leaves, map(layout_of, inputs))),
            list(zip(function(*leaves), map(layout_of, self.examples))),
            wanted,
            range(len(self.examples)),
        )

    def forward(self, inputs, seed=0):
        outputs = [np.empty_like(it) for it in self.examples]
        return outputs, self.plan.forward(addresses(*inputs, *outputs), seed)

    def backward(self, inputs, saves, cotangents, retain=False):
        present = [c for c in cotangents if c is not None]
        strides = tuple(None if c is None else layout_of(c).strides for c in cotangents)
        plan = self.plan.backward_from(strides)
        grads = {"xw"[i]: np.empty(inputs[i].shape) for i in plan.reached}
        kept = [inputs[i] for i in self.plan.saved_inputs]
        self.plan.backward(plan, saves, addresses(*kept, *present, *grads.values()), retain)
        return grads

    def assert_empty(self):
        self.arena.assert_unpinned()
        assert self.arena.stats().live_bytes == 0


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], 1e-12, 1e-12)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_forwards_wait_across_a_reset_and_go_back_in_any_order(function):
    f, calls = Function(function), []
    for seed in range(3):
        inputs = draw(seed)
        outputs, saves = f.forward(inputs)
        assert_close(dict(enumerate(outputs)), dict(enumerate(walked(function, inputs))))
        calls.append((inputs, saves, [np.array(np.cos(y)) for y in outputs]))
        for output in outputs:
            output[...] = np.nan  # they are the caller's, so backward must not read them
    f.arena.reset()
    for inputs, saves, cotangents in (calls[1], calls[0], calls[2]):
        assert_close(f.backward(inputs, saves, cotangents), walked(function, inputs, cotangents))
    f.assert_empty()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_retained_saves_serve_each_output_alone(function):
    f, inputs = Function(function), draw(1)
    outputs, saves = f.forward(inputs)
    held = f.arena.stats().live_bytes
    for position, output in enumerate(outputs):
        cotangents = [None] * len(outputs)
        cotangents[position] = np.broadcast_to(0.5, output.shape)
        found = f.backward(
            [it.copy("K") if it.flags.c_contiguous else it for it in inputs],
            saves,
            cotangents,
            retain=True,
        )
        assert_close(found, walked(function, inputs, cotangents))
        assert f.arena.stats().live_bytes == held
    del saves
    f.assert_empty()


def test_saves_are_pins_and_inputs_are_not_copied():
    f = Function(lambda x, w: (ops.exp(x @ w) @ w, x + 1))
    _, saves = f.forward(draw(0))
    assert f.plan.saved_inputs == [0, 1]
    with pytest.raises(AssertionError, match="matmul"):
        f.arena.assert_unpinned()
    assert {block.label.partition("#")[0] for block in saves.frame} <= {"exp", "matmul"}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_with_no_gradient_wanted_nothing_is_saved(function):
    f = Function(function, wanted=())
    _, saves = f.forward(draw(0))
    assert not (saves.sets or f.plan.saved_inputs)
    f.assert_empty()


def test_each_call_keeps_the_mask_of_its_seed():
    f, inputs = Function(lambda x, w: (ops.dropout(x, 0.5), w + 1)), draw(0)
    calls = [f.forward(inputs, seed) for seed in (1, 2, 1)]
    masks = [outputs[0] != 0 for outputs, _ in calls]
    assert (masks[0] == masks[2]).all() and (masks[0] != masks[1]).any()
    for mask, (_, saves) in zip(masks, calls):
        assert_close(f.backward(inputs, saves, [np.ones(mask.shape), None]), {"x": 2.0 * mask})


@pytest.mark.parametrize("function", [plain, custom])
def test_threads_share_a_plan_and_finish_each_others_calls(function):
    f, batches = Function(function), [draw(seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        calls = list(pool.map(f.forward, batches))[::-1]
        found = pool.map(lambda i, call: f.backward(i, call[1], call[0]), batches[::-1], calls)
        for grads, inputs, (outputs, _) in zip(found, batches[::-1], calls):
            assert_close(grads, walked(function, inputs, outputs))
    f.assert_empty()


class Failing(Cube):
    fails_in = None

    def forward(self, x):
        if self.fails_in == "forward":
            raise GraphError("no forward today")
        return super().forward(x)

    def backward(self, grad, x):
        if self.fails_in == "backward":
            raise GraphError("no backward today")
        return super().backward(grad, x)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_failure_unpins_its_own_call_and_no_other(where, monkeypatch):
    def function(x, w):
        return ops.tanh(Builder().add(Failing(), ops.tanh(x @ w))), x + 1

    f, inputs = Function(function), draw(0)
    outputs, waiting = f.forward(inputs)
    held = f.arena.stats().pinned_bytes
    with monkeypatch.context() as patch, pytest.raises(GraphError, match="today") as caught:
        patch.setattr(Failing, "fails_in", where)
        f.backward(inputs, f.forward(inputs)[1], outputs)
    assert "Failing#" in str(caught.value) and f.arena.stats().pinned_bytes == held
    assert_close(f.backward(inputs, waiting, outputs), walked(function, inputs, outputs))
    f.arena.assert_unpinned()


def test_a_full_arena_leaves_nothing_pinned():
    f, waiting = Function(plain, Arena("4KiB")), []
    with pytest.raises(ArenaExhausted, match="cannot allocate"):
        while True:
            waiting.append(f.forward(draw(0)))
    assert waiting
    waiting.clear()
    f.assert_empty()
