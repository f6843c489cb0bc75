import numpy as np
import pytest
from support.models import assert_clean, assert_same_bits, builder

from graph import Builder, GraphError, Node, Parameter, checkpoint, ops
from graph.core.leaves import apply, outputs_of
from graph.core.op import Op


class Polar(Node):
    """The sine, the cosine, and where the input is positive."""

    def forward(self, x):
        return np.sin(x), np.cos(x), x > 0

    def backward(self, grads, x):
        of_sine, of_cosine, of_mask = grads
        assert of_mask is None
        return (of_sine * np.cos(x) - of_cosine * np.sin(x),)

    def infer(self, x):
        return x, x, (x.shape, "bool")


class SumAndDifference(Op):
    name, outputs = "sum_and_difference", 2

    def infer(self, a, b):
        return [a.spec, a.spec]

    def forward(self, ctx, a, b):
        formulas = zip(("add", "subtract"), ctx.specs)
        return tuple(ctx.map(formula, ctx.empty(*spec), a, b) for formula, spec in formulas)

    def backward(self, ctx, grad):
        return self.forward(ctx, *[0.0 if it is None else it for it in grad])


X = np.linspace(-1, 2, 5)
WAYS = ["replayed", "compiled", "parallel", "checked", "checkpointed"]


def gradient_by(way, loss_of):
    b, w = Builder(check=True) if way == "checked" else builder(), Parameter(X)
    loss = checkpoint(loss_of, b, w) if way == "checkpointed" else loss_of(b, w)
    g, found = b.build(ops.sum(loss * 1)), []
    step = g.compile(backward=True)
    for _ in range(3):
        w.grad = None
        if way == "compiled":
            step()
        else:
            g.forward(parallel=way == "parallel")
            g.arena.reset(retain=True)
            g.backward()
        assert_clean(g.arena)
        found.append(w.grad)
    assert_same_bits(found[1:], found[:1] * 2)
    return found[0]


@pytest.mark.parametrize("way", WAYS)
def test_a_custom_node_gets_a_gradient_for_each_output(way):
    def loss_of(b, w):
        sine, cosine, positive = b.add(Polar(), w * 1, outputs=3)
        return ops.where(positive, sine, 0) + 2 * cosine

    np.testing.assert_allclose(gradient_by(way, loss_of), (X > 0) * np.cos(X) - 2 * np.sin(X))


@pytest.mark.parametrize("way", WAYS)
def test_an_unused_output_has_a_gradient_of_zeros(way):
    found = gradient_by(way, lambda b, w: b.add(Polar(), w, outputs=3)[1])
    np.testing.assert_allclose(found, -np.sin(X))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("used", "expected"), [((0, 1), 2), ((0,), 4), ((1,), -2)])
def test_a_built_in_op_may_have_several(way, used, expected):
    def loss_of(b, w):
        both = outputs_of(apply(SumAndDifference(), w, 3 * w))
        return sum(both[i] for i in used)

    assert gradient_by(way, loss_of).tolist() == [expected] * 5


def test_each_can_be_an_output_of_the_graph():
    b = builder()
    g = b.build(b.add(Polar(), b.input("x"), outputs=3))
    for run in (g.forward, g.forward, g.compile()):
        assert_same_bits(run(X), [np.sin(X), np.cos(X), X > 0])


@pytest.mark.parametrize(
    ("outputs", "compiled", "message"),
    [
        (1, False, "one array, not tuple: add it with outputs=n"),
        (2, False, r"Polar#0: forward must return a tuple of 2 arrays, not 3"),
        (2, True, "infer must return .* for each of 2 outputs"),
        *[(bad, False, "outputs must be a whole number") for bad in (0, 1.5, True, None)],
    ],
)
def test_a_wrong_count_is_named(outputs, compiled, message):
    b = builder()
    with pytest.raises(GraphError, match=message):
        g = b.build(b.add(Polar(), b.input("x"), outputs=outputs))
        (g.compile() if compiled else g.forward)(X)
    assert_clean(b.arena)
