"""Ops and engines that are wrong on purpose, each with the harness that must catch it."""

from dataclasses import replace

import numpy as np
import pytest
from support.subjects import HARNESSES, assert_caught, drawn

from graph import Builder, ops, verify
from graph.core.definition import Composite
from graph.core.leaves import apply
from graph.core.registry import REGISTRY, Record
from graph.engines.native import NativeEngine
from graph.engines.numpy import NumpyEngine
from graph.engines.numpy.kernels import KERNELS
from graph.verify import gradcheck, invariance, oracle, parity, ulp


class Product(Composite):
    name = "product"

    def infer(self, x, y):
        return x.spec

    def define(self, ctx, x, y):
        return x * y

    def forward(self, ctx, x, y):
        ctx.save(x, y)
        return self.times(ctx, x, y)

    def backward(self, ctx, grad):
        x, y = ctx.saved
        return self.times(ctx, grad, y), self.times(ctx, grad, x)

    def times(self, ctx, x, y):
        return ctx.nested(ops.multiply(1.0, 1.0).op, (False, False)).forward([x, y])


class DefinedWithAnOffset(Product):
    def define(self, ctx, x, y):
        return x * y + 1


class DefinedWithAnotherGradient(Product):
    def define(self, ctx, x, y):
        return x * ops.stop_gradient(y)


class FlatRule(Product):
    def vjp(self, ctx, grad, x, y):
        return grad * ops.stop_gradient(y), grad * x


class MisreadsNeeds(Product):
    def backward(self, ctx, grad):
        by_x, by_y = super().backward(ctx, grad)
        return (by_x, by_y) if ctx.needs[0] else (None, None)


class WritesItsGradient(Product):
    def backward(self, ctx, grad):
        grads = super().backward(ctx, grad)
        ctx.copy(grad, grads[0])
        return grads


class WritesItsOperand(Product):
    def forward(self, ctx, x, y):
        ctx.save(ctx.copy(ctx.empty(*x.spec), x), y)
        return ctx.copy(ctx.empty(*x.spec), ctx.copy(x, self.times(ctx, x, y)))


class KeepsItsOperands(Product):
    def forward(self, ctx, x, y):
        self.kept = x, y
        return self.times(ctx, x, y)

    def backward(self, ctx, grad):
        return self.times(ctx, grad, self.kept[1]), self.times(ctx, grad, self.kept[0])


def product(op):
    def function(x, y):
        return apply(op(), x, y)

    return Record(op.__name__, function, drawn((3, 4), (3, 4)), lambda torch, x, y: x * y)


WRONG = [
    (gradcheck, product(DefinedWithAnOffset), "definition against forward"),
    (gradcheck, product(DefinedWithAnotherGradient), "ops.grad against backward"),
    (gradcheck, product(FlatRule), "second derivative for x1"),
    (gradcheck, product(MisreadsNeeds), "when only x1 wants a gradient"),
    (gradcheck, product(WritesItsGradient), "backward wrote to the gradient"),
    (gradcheck, product(WritesItsOperand), "forward wrote to its operand x0"),
    (parity, product(KeepsItsOperands), r"reset-between-fwd-bwd\] KeepsItsOperands"),
]


@pytest.mark.parametrize(("harness", "record", "words"), WRONG)
def test_a_wrong_registered_op_is_caught(harness, record, words, monkeypatch):
    monkeypatch.setitem(REGISTRY, record.name, record)
    assert_caught(harness, record.name, words)


@pytest.mark.parametrize("harness", HARNESSES)
def test_the_right_op_passes(harness):
    pytest.importorskip("torch")
    harness(product(Product)).require()


def test_the_wrong_definition_of_a_built_in_op_is_caught(monkeypatch):
    kind = type(ops.softmax(1.0).op)
    define = kind.define
    monkeypatch.setattr(kind, "define", lambda *args: define(*args) + 1e-9)
    assert_caught(gradcheck, "softmax", "definition against forward")


def test_a_function_that_only_approximates_its_twin_is_caught():
    pytest.importorskip("torch")
    record = verify.subject(lambda x: x - x**3 / 6, drawn(5, scale=0.2), lambda torch, x: x.sin())
    assert_caught(ulp, record, "over the budget of 64")


def test_a_twin_that_runs_our_graph_is_refused():
    torch = pytest.importorskip("torch")

    def twin(_, x):
        b = Builder()
        return torch.from_numpy(b.build(ops.floor(b.input("x"))).forward(x.detach().numpy()))

    assert_caught(oracle, replace(REGISTRY["floor"], twin=twin), "the twin ran one of our graphs")


class DropsTheLastLaunchOfAReplay(NumpyEngine):
    def replay(self, launches, counters=()):
        return super().replay(launches[:-1], counters)


class ClobbersItsOperands(NativeEngine):
    def launch(self, kernel, outs, ins, params):
        super().launch(kernel, outs, ins, params)
        if kernel == "softmax":
            self.view(ins[0])[...] = 0


class WritesOnlyWholeVectors(NumpyEngine):
    def launch(self, kernel, outs, ins, params):
        before = self.view(outs[0]).copy()
        super().launch(kernel, outs, ins, params)
        if kernel == "softmax" and before.size % 8:
            self.view(outs[0]).flat[-1] = before.flat[-1]


class RoundsThroughFloat32(NumpyEngine):
    def launch(self, kernel, outs, ins, params):
        super().launch(kernel, outs, ins, params)
        if kernel == "softmax":
            self.view(outs[0])[...] = self.view(outs[0]).astype("float32")


@pytest.mark.parametrize(
    ("harness", "engine", "options", "words"),
    [
        (parity, DropsTheLastLaunchOfAReplay, {}, "compiled"),
        (gradcheck, ClobbersItsOperands, {}, "forward wrote to its operand"),
        (parity, WritesOnlyWholeVectors, {}, "forward: .*nan"),
        (ulp, RoundsThroughFloat32, {"dtype": "float64"}, "softmax.* over the budget"),
    ],
)
def test_a_wrong_engine_is_caught(harness, engine, options, words):
    assert_caught(harness, ["abs", "softmax"], words, engine=engine, **options)


@pytest.mark.parametrize("harness", [ulp, invariance])
def test_the_numpy_engine_is_not_its_own_reference(harness, monkeypatch):
    softmax = KERNELS["softmax"]

    def skewed(outs, ins, params):
        softmax(outs, ins, params)
        outs[0][...] *= np.float32(1.01)

    monkeypatch.setitem(KERNELS, "softmax", skewed)
    assert_caught(harness, "softmax", "forward: ", engine="numpy")
    assert "the engine is its own reference" in str(parity("softmax", engine="numpy").require())
