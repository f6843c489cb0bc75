"""Modules, their files, nested gradients and custom nodes on a device."""

import numpy as np
import pytest
from support.models import assert_clean, assert_same_bits, builder
from support.optimizers import everything
from support.ways import step_of

import graph
from graph import Node, Parameter, nn, ops, optim

X = np.random.default_rng(0).normal(size=(4, 2, 6)).astype("float32")
every_way = pytest.mark.parametrize("way", ["replayed", "compiled"])


class Model(nn.Module):
    def __init__(self, seed, dtype):
        super().__init__()
        options = {"rng": np.random.default_rng(seed), "dtype": dtype}
        self.stem = nn.Sequential(
            nn.Conv1d(2, 4, 3, bias=False, **options), nn.BatchNorm1d(4, dtype=dtype), nn.Dropout()
        )
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True, **options)

    def forward(self, x):
        x = self.stem(x)
        return self.attention(x, x, x, need_weights=False)[0]


def trainer(engine, seed=0, dtype="float32"):
    b, model = builder(engine), Model(seed, dtype)
    y = model(b.input("x", dtype))
    g, opt = b.build((y * y).mean()), optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return model, g, opt


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_goes_on_from_a_file_on_the_other_engine(engine, assert_agree, dtype, tmp_path):
    results = []
    for first, second in (engine, "native"), ("native", engine), ("native", "native"):
        _, g, opt = trainer(first, 0, dtype)
        g.compile(opt)(X)
        graph.save(tmp_path / "run", g, opt)
        model, g, opt = trainer(second, 1, dtype)
        graph.load(tmp_path / "run", g, opt)
        results.append([g.compile(opt)(X), *model.state_dict().values()])
    assert_agree(results[:2], results[2:] * 2)


def test_a_compiled_step_sees_a_loaded_state_dict_and_a_module_in_evaluation(assert_follows_cpu):
    state = Model(1, "float32").state_dict()

    def run(engine):
        model, g, opt = trainer(engine)
        step = g.compile(opt)
        losses = [step(X)]
        model.load_state_dict(state)
        assert_same_bits([*model.state_dict().values()], [*state.values()])
        losses.append(step(X))
        model.stem.eval()
        return losses, step(X), [*model.state_dict().values()]

    assert_follows_cpu(run)


@every_way
def test_a_loss_of_second_derivatives_trains(assert_follows_cpu, way):
    def run(engine):
        b, rng = builder(engine), np.random.default_rng(0)
        net = nn.Sequential(
            nn.Linear(6, 5, rng=rng), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 1, rng=rng)
        )
        x = b.input("x")
        slope = ops.grad(net(x), x)
        curvature = ops.grad(slope[..., 0], x)
        g = b.build((curvature * curvature).mean() + net(x).mean(), slope)
        step = step_of(g, opt := optim.SGD(net.parameters(), 0.01), way)
        return [step(X) for _ in range(3)], everything(opt)

    assert_follows_cpu(run)


class Parts(Node):
    """The square, the double, and where the input is positive."""

    def forward(self, x):
        return x * x, 2 * x, x > 0

    def backward(self, grads, x):
        of_square, of_double, of_mask = grads
        assert of_mask is None
        return (2 * x * of_square + 2 * of_double,)

    def infer(self, x):
        return x, x, (x.shape, "bool")


@every_way
def test_a_custom_node_has_several_outputs(engine, way):
    b, w = builder(engine), Parameter(np.float32([-2, 1, 3]))
    square, double, positive = b.add(Parts(), w, outputs=3)
    g = b.build(ops.where(positive, square, double).sum())
    step = step_of(g, optim.SGD([w], 0.25), way)
    assert [step() for _ in range(3)] == [6, -2.5, -5.375]
    assert w.state.read().tolist() == [-3.5, 0.125, 0.375]
    assert_clean(g.arena)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sorts_scans_scatters_and_draws_train_in_one_step(assert_follows_cpu, dtype):
    def run(engine):
        b, w = builder(engine), Parameter(X[0].astype(dtype))
        best, places = ops.topk(w, 3)
        spread = ops.scatter_add(ops.cumsum(w, 1), 1, places, ops.cumprod(best, 1))
        noisy = ops.normal(ops.tril(ops.pad(spread, ((0, 1), (1, 0)))), 0.1)
        loss = ops.einsum("ij,kj->ik", noisy, ops.roll(noisy, 1, 1)).mean()
        g = b.build(loss, places, ops.argmax(w, 1), ops.categorical(w))
        step = g.compile(optim.SGD([w], 0.01))
        return [step() for _ in range(2)], w.state.read()

    assert_follows_cpu(run)
