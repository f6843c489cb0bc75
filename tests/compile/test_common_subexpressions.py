"""A compiled step computes each value once, however many gradient rules need it."""

from collections import Counter

import numpy as np
from support.models import assert_same_bits, builder

from graph import Node, Parameter, checkpoint, ops
from graph.compile.ir import is_kernel
from graph.engines.program import Program

X = np.linspace(-1, 1, 12).reshape(4, 3)


def formulas_of(g):
    """How often a compiled step runs each formula. It must have the bits of the walker."""
    (w,) = g.parameters()
    loss = g.forward(X)
    g.backward()
    walked, w.grad = (loss, w.grad.copy()), None
    step = g.compile(backward=True)
    assert_same_bits((step(X), w.grad), walked)
    params = [p for it in step.plan.trace.instructions if is_kernel(it) for p in it.params]
    return Counter(name for p in params if isinstance(p, Program) for name, _ in p.steps)


def curvature(w, x):
    return ops.grad(ops.grad(ops.exp(x @ w), x) ** 2, x)


def test_gradient_rules_read_the_forward_value():
    b, w = builder(), Parameter(np.eye(3) + 0.1)
    assert formulas_of(b.build(curvature(w, b.input("x")).sum()))["exp"] == 1


def test_a_checkpoint_still_runs_again():
    b, w = builder(), Parameter(np.eye(3) + 0.1)
    g = b.build(ops.sin(checkpoint(curvature, w, b.input("x"))).sum())
    assert formulas_of(g)["exp"] == 2


def test_zeros_of_either_sign_stay_apart():
    b = builder()
    x = b.input("x")
    step = b.build(ops.grad(x * 0.0, x) * 1, ops.grad(x * -0.0, x) * 1).compile()
    assert [np.signbit(it).item() for it in step(np.ones(1))] == [False, True]


def test_a_value_is_made_again_after_a_custom_node_changes_its_parameter():
    class Doubles(Node):
        def infer(self, x):
            return x

        def forward(self, x):
            w.data[...] *= 2
            return x

    b, w = builder(), Parameter(np.ones(1))
    before = ops.exp(w)
    g = b.build(b.add(Doubles(), before), ops.grad(before, w) + 0)
    np.testing.assert_allclose(g.compile()(), [[np.e], [np.e**2]])
