"""Models in bfloat16: how they are made or converted, and that every layer and tool takes them."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from support.layers import LAYERS, SEQUENCE, maker
from support.models import assert_same_bits, builder, rows, tiny_gpt, tokens, weights
from support.ways import builder_for, step_of

from graph import GraphError, Node, Parameter, nn, ops, optim

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
MORE_LAYERS = [
    "LSTM(7, 5, 2, bidirectional=True, proj_size=3)",
    "GRU(7, 5)",
    "MultiheadAttention(7, 1, add_bias_kv=True, add_zero_attn=True)",
]
ALL_LAYERS = LAYERS | dict.fromkeys(MORE_LAYERS, SEQUENCE)


def made(source):
    nn.manual_seed(0)
    return maker(source)(nn)


def results(layer, x):
    """The output, and the gradients of the input and the parameters."""
    b = builder()
    value = b.input("x", requires_grad=x.dtype != "int64")
    y = layer(*[value] * (3 if isinstance(layer, nn.MultiheadAttention) else 1))
    g = b.build(y[0] if isinstance(y, tuple) else y)
    out = g.forward(x)
    seed = np.random.default_rng(1).standard_normal(out.shape).astype(BFLOAT16)
    return [out, *g.backward(seed).values(), *(p.grad for p in layer.parameters())]


@pytest.mark.parametrize("source", ALL_LAYERS)
def test_a_layer_stays_in_bfloat16_and_near_float32(source):
    x, layer = ALL_LAYERS[source], made(source).bfloat16()
    if isinstance(x, tuple):
        x = np.random.default_rng(0).standard_normal(x).astype(BFLOAT16)
    wide = results(copy.deepcopy(layer).float(), x if x.dtype == "int64" else x.astype("float32"))
    for actual, expected in zip(results(layer, x), wide, strict=True):
        assert actual.dtype == BFLOAT16
        # One rounding is 2**-8 of a value at most. A recurrence has some at each step of time.
        margin = (8 if isinstance(layer, nn.LSTM | nn.GRU) else 4) * 2**-8 * abs(expected).max()
        np.testing.assert_allclose(actual.astype("float32"), expected, 0, margin, equal_nan=False)


@pytest.mark.parametrize("source", [it for it in ALL_LAYERS if made(it).state_dict()])
def test_first_weights_are_those_of_float32_rounded(source):
    ours = made(f"{source[:-1]}{', ' * (source[-2] != '(')}dtype='bfloat16')").state_dict()
    for key, array in made(source).state_dict().items():
        assert_same_bits(ours[key], array if array.dtype == "int64" else array.astype(BFLOAT16))


@pytest.mark.parametrize("library", ["a name", "ml_dtypes", "torch"])
def test_each_spelling_wherever_a_dtype_goes(library):
    dtype = "bfloat16" if library == "a name" else pytest.importorskip(library).bfloat16
    b = builder()
    x = b.input("x")
    values = [
        *(b.input("y", dtype), x.astype(dtype), ops.one_hot([0], 2, dtype)),
        *(ops.zeros(2, dtype), ops.ones(2, dtype), ops.full(2, 0.1, dtype)),
        *(ops.zeros_like(x, dtype), ops.ones_like(x, dtype), ops.full_like(x, 0.1, dtype)),
        *(ops.arange(3, dtype=dtype), ops.uniform(size=2, dtype=dtype), ops.normal(dtype=dtype)),
        *(nn.Linear(2, 2, dtype=dtype).weight, nn.Linear(2, 2).to(dtype).weight),
    ]
    found = b.build(*values).forward(x=np.ones(2), y=np.ones(2))
    assert [it.dtype for it in found] == [BFLOAT16] * len(values)


def test_a_scalar_such_as_a_loss_is_a_number():
    p, half = Parameter(np.ones(2, BFLOAT16), "p"), ml_dtypes.bfloat16(0.5)
    found = builder().build(half * p, p * half, ops.full(2, half, BFLOAT16)).forward()
    assert_same_bits(found, [np.full(2, half)] * 3)
    assert repr(p) == "<Parameter p (2,) bfloat16>"


def net():
    model = nn.Sequential(nn.Linear(5, 5, rng=0), nn.BatchNorm1d(5), nn.Linear(5, 5, rng=1))
    model[2].weight = model[0].weight
    return model


def graph_of(model, b=None):
    b = b or builder()
    return b.build(ops.cross_entropy(model(b.input("x")), b.input("y")))


@pytest.mark.parametrize(
    ("method", "dtype"), [("bfloat16", BFLOAT16), ("float", "float32"), ("double", "float64")]
)
def test_a_conversion_keeps_each_parameter_and_rounds_it_once(method, dtype):
    model = net().double()
    model[0].bias.data = np.full(5, 1 + 2**-8 + 2**-40)  # by way of float32, it would round down
    model[1].weight.requires_grad = False
    g = graph_of(model)
    g.forward(**rows(0)), g.backward()
    params, state, grad = model.parameters(), model.state_dict(), model[0].weight.grad
    assert getattr(model, method)() is model
    assert [*map(id, model.parameters())] == [*map(id, params)]
    for key, array in model.state_dict().items():
        assert_same_bits(array, state[key].astype("int64" if "tracked" in key else dtype))
    assert model[0].bias.data[0] > 1 and not model[1].weight.requires_grad
    assert_same_bits(model[0].weight.grad, grad.astype(dtype))


def test_what_was_made_before_a_conversion_refuses_to_run():
    model = net()
    g, opt = graph_of(model), optim.AdamW(model.parameters())
    step, uncompiled = g.compile(opt), step_of(g, opt, "replayed")
    for _ in range(3):
        step(**rows(0)), uncompiled(**rows(0))
    model.float()  # which changes nothing
    g.forward(**rows(0))
    model.bfloat16()
    with pytest.raises(GraphError, match="between forward and backward"):
        g.backward()
    before, cause = weights(g), "'0.weight' was converted from float32 to bfloat16 after this"
    for call in (g.forward, step, g.compile()) * 2:
        with pytest.raises(GraphError, match=f"{cause} graph was made: make a new graph"):
            call(**rows(0))
    for call in (opt.step, lambda: graph_of(model).compile(opt)(**rows(0))) * 2:
        with pytest.raises(GraphError, match=f"{cause} optimizer was made"):
            call()
    assert_same_bits(weights(g), before)
    assert graph_of(model).compile(optim.AdamW(model.parameters()))(**rows(0)).dtype == BFLOAT16
    expected = graph_of(copy.deepcopy(model.float())).forward(**rows(1))
    assert_same_bits(step(**rows(1)), expected)  # in the old dtype again, and over the new memory


@pytest.mark.parametrize("dtype", ["float16", "int64", None, "cpu"])
def test_a_conversion_to_anything_else_is_refused(dtype):
    with pytest.raises(GraphError, match=rf"Linear\.to.*{dtype}"):
        nn.Linear(2, 2).to(dtype)


def test_a_subclass_may_use_the_names_of_the_conversions():
    class Own(nn.Layer):
        def __init__(self):
            super().__init__("own", "float32")
            self.to, self.double = nn.Linear(2, 2), True

        def float(self):
            return "its own"

    own = Own()
    assert nn.Sequential(own).double()[0].to.weight.dtype == "float64"
    assert own.bfloat16().to.weight.dtype == BFLOAT16 and own.float() == "its own"


def test_copies_and_state_dicts_keep_the_bits():
    model, twin = net().bfloat16(), net().bfloat16()
    g = graph_of(model)
    step = g.compile(optim.AdamW(model.parameters()))
    step(**rows(0))
    twin.load_state_dict(pickle.loads(pickle.dumps(model)).state_dict())
    assert_same_bits([*twin.state_dict().values()], [*model.state_dict().values()])
    steps = [pickle.loads(pickle.dumps(step)), copy.deepcopy(step), step]
    *others, expected = [[it(**rows(i)) for i in range(9)] for it in steps]
    assert_same_bits(others, [expected] * 2)


class Square(Node):
    def forward(self, x):
        self.save_for_backward(np.add(x, x, out=self.empty(x.shape, x.dtype)))
        return x * x

    def backward(self, grad, x):
        return self.saved[0].astype("float32") * grad  # the graph rounds it

    def infer(self, x):
        return x


@pytest.mark.parametrize("way", ["replayed", "compiled", "checked", "parallel"])
def test_a_custom_node_trains_with_the_same_bits_in_every_way(way):
    def run(way):
        b, model = builder_for(way), net().bfloat16()
        g = graph_of(lambda x: model[2](b.add(Square(), model[:2](x))), b)
        step = step_of(g, optim.SGD(g.parameters(), 0.1), way)
        return [step(**rows(0)) for _ in range(4)], weights(g)

    losses, trained = run("walked")
    assert losses[-1].dtype == BFLOAT16 and losses[-1] < losses[0]
    assert_same_bits(run(way), (losses, trained))


def test_reports_plans_and_profiles_count_two_bytes(tmp_path):
    def figures(dtype):
        b = builder()
        g = b.build(ops.exp(b.input("x") * Parameter(np.ones(4096, dtype))).sum())
        g.forward(x := np.zeros(4096, dtype))
        saved, step = g.report().saved_bytes, g.compile(backward=True)
        step(x)
        return saved, max(it.nbytes for it in step.plan.allocations), step.profile(x).rows[0].nbytes

    assert [2 * it for it in figures("bfloat16")] == [*figures("float32")]
    g = tiny_gpt(dtype="bfloat16")
    (step := g.compile(optim.AdamW(g.parameters())))(**tokens(0))
    step.plan.save(tmp_path / "plan.html")
    assert "matmul" in repr(step.profile(**tokens(0))) and (tmp_path / "plan.html").stat().st_size
