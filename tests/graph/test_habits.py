"""What Python, NumPy and PyTorch have taught people to write either works, or says why not."""

import copy
import math
import pickle

import numpy as np
import pytest
from support.models import assert_same_bits, builder, rows, tiny_mlp, uncompiled_step, weights

from graph import Builder, GraphError, Node, Parameter, nn, ops, optim

X = np.array([[1, 2, 3], [4, 5, 6]], "float32")
copiers = pytest.mark.parametrize(
    "copier", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))], ids=["copy", "pickle"]
)


@copiers
@pytest.mark.parametrize("used", [False, True])
def test_a_copied_layer_has_weights_of_its_own(copier, used):
    def output(layer):
        return builder().build(layer(X)).forward().tolist()

    layer = nn.Linear(3, 1, bias=False, name="head")
    layer.weight.data, layer.weight.requires_grad = [[1, 0, 0]], False
    if used:
        output(layer)
    twin = copier(layer)
    assert (twin.weight.name, twin.weight.requires_grad) == ("head.weight", False)
    twin.weight.data *= 2
    assert (output(layer), output(twin)) == ([[1], [4]], [[2], [8]])


@copiers
def test_a_copied_constant_has_memory_of_its_own(copier):
    (constant,) = ops.negative(X).inputs
    twin = copier(constant)
    constant.state.array[...] = 0
    assert_same_bits(builder().build(-twin).forward(), -X)


def test_inputs_of_another_builder_keep_their_order_in_every_call():
    older, b = builder().input("older"), builder()
    g = b.build(older - b.input("own"))
    step = g.compile()
    assert [run(X, 3 * X)[0, 0] for run in (g.forward, step, step)] == [-2] * 3


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("make", "want"),
    [
        (lambda x: (x > 1) ^ (x > 2), X == 2),
        (lambda x: ~(x > 1) | (True & (x > 5)), (X == 1) | (X == 6)),
        (lambda x: ops.broadcast_to(1.0, (x.shape[0], 3)), np.ones_like(X)),
        (lambda x: x.shape[1].reshape(1)[None], np.array([[3]])),
        (lambda x: x.astype(int) ** np.int64(-1), 1 / X),
        (lambda x: x.sum(0, np.True_), X.sum(0, keepdims=True)),
    ],
)
def test_it_works(make, want, compiled):
    b = builder()
    g = b.build(make(b.input("x")))
    assert_same_bits((g.compile() if compiled else g.forward)(X), want)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x.astype(int) & 2, "bools, not int64.*logical_and"),
        (lambda x: ~x.astype(int), "bools, not int64.*logical_not"),
        (lambda x: x | (x > 0), "bools, not float32"),
        (lambda x: x.sum(0, np.float64), "sum: keepdims"),
        (lambda x: ops.attention(x, x, x, 1, np.ones((1, 1), bool)), "causal must be"),
        (lambda x: x[None].transpose(1, 2), "swapaxes"),
        (lambda x: x * (-x.shape[0]) ** 0.5, "no float"),
        (lambda x: x.shape[0] ** 100, "no int64"),
        (lambda x: ops.sum([x, x]), "<Input x> is symbolic"),
        (lambda x: x * Parameter(X, False), "its name"),
        (lambda x: x * Parameter(Parameter(X)), r"\.data"),
        (lambda x: x.astype("f4,("), "not a dtype"),
        (lambda x: bool(Parameter(X, "equal")), "truth value"),
        (lambda x: Builder("numpy"), "needs an Arena.*not 'numpy'"),
        (lambda x: tiny_mlp().compile(optim.SGD), "an optimizer from"),
        (lambda x: tiny_mlp().save_for_backward(X), "takes a Node"),
    ],
)
def test_it_says_why_not(make, message):
    b = builder()
    with pytest.raises(GraphError, match=message):
        b.build(make(b.input("x"))).forward(X)


@pytest.mark.parametrize(
    "use", [np.asarray, lambda x: np.dot(x, X), float, lambda x: math.sqrt(x.shape[0])]
)
def test_a_value_never_passes_for_data(use):
    with pytest.raises(TypeError, match="is symbolic"):
        use(builder().input("x"))


def test_a_parameter_is_found_in_a_mixed_list():
    w, other = Parameter(X), Parameter(X)
    assert w in [None, "bias", other, w]
    assert w not in [None, "bias", other]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_python_float_from_a_node_follows_its_inputs(dtype):
    class Total(Node):
        def forward(self, x):
            return float(x.sum())

        def infer(self, x):
            return (), x.dtype

    b = builder()
    g = b.build(b.add(Total(), b.input("x")))
    for run in (g.forward, g.compile()):
        assert_same_bits(run(X.astype(dtype)), np.array(21, dtype))


def test_counts_may_be_numpy_integers():
    g, plain = tiny_mlp(), tiny_mlp()
    step = g.compile(optim.SGD(g.parameters()), accumulate=np.int64(2))
    step.profile(**rows(0), repeat=np.int8(1))
    step(**rows(0))
    step(**rows(0))
    uncompiled_step(plain, optim.SGD(plain.parameters()))(**rows(0))
    assert_same_bits(weights(g), weights(plain))
