"""A copy or a pickle has memory of its own, and trains to the same bits."""

import copy
import pickle

import numpy as np
import pytest
from gpt import GPT, Config
from support.models import (
    Cube,
    assert_same_bits,
    builder,
    rows,
    tiny_mlp,
    tokens,
    uncompiled_step,
    weights,
)
from support.nonfinite import poisoned, stateful
from support.optimizers import Factored, everything
from support.processes import output_of

import graph
from arena import Arena
from graph import Builder, GraphError, Parameter, nn, ops, optim
from graph.core.registry import REGISTRY


def pickled(item):
    return pickle.loads(pickle.dumps(item))


copiers = pytest.mark.parametrize("copied", [copy.deepcopy, pickled])


def small_gpt():
    return GPT(Config(19, context=12, width=8, layers=1, heads=2, dropout=0.2))


def loss_graph(model):
    b = builder()
    return b.build(ops.cross_entropy(model(b.input("x")), b.input("y")))


def train(g, opt):
    step = g.compile(opt)
    return [*(step(**tokens(seed)) for seed in range(3)), *weights(g)]


@copiers
def test_a_copied_model_trains_alone_and_alike(copied):
    model = small_gpt()
    early, g = copied(model), loss_graph(model)
    twins = [loss_graph(early), loss_graph(copied(model))]
    results = [train(each, optim.AdamW(each.parameters())) for each in (*twins, g)]
    assert_same_bits(results[:2], [results[2]] * 2)


@copiers
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adagrad, Factored])
def test_a_model_is_copied_with_its_graph_and_its_optimizer(copied, kind):
    g = loss_graph(model := small_gpt())
    opt = kind(g.parameters(), max_grad_norm=1, no_decay=lambda p: len(p.shape) < 2)
    for seed in range(3):
        uncompiled_step(g, opt)(**tokens(seed))
    train(g, opt)
    twin_graph, twin, twin_opt = copied((g, model, opt))
    assert twin_graph.parameters() == twin_opt.params and twin_graph.arena is not g.arena
    for each in opt, twin_opt:
        each.lr = 0.05
        each.step()  # with the gradients that they have
    twin.eval()
    assert model.training
    model.eval()
    assert_same_bits(train(twin_graph, twin_opt), train(g, opt))
    assert_same_bits([*twin.state_dict().values()], [*model.state_dict().values()])


@copiers
def test_a_graph_alone_keeps_its_names_its_mode_and_its_settings(copied, tmp_path):
    b, model = Builder(Arena("8MiB"), check=True), nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    g = b.build(b.add(Cube(), model(b.input("x"))).sum())
    g.engine.threads, g.training = 1, False
    g.forward(np.ones((1, 2)))
    twin_builder, twin, part = copied((b, g, g.select(model[0].bias)))
    assert [p.name for p in twin.parameters()] == ["0.weight", "0.bias"]
    assert twin.arena is part.arena is twin_builder.arena and twin.rng is part.rng
    assert twin.arena.stats().capacity == 8 << 20 and twin.provenance()["threads"] == 1
    with pytest.raises(GraphError, match="backward needs a forward"):
        twin.backward()
    with pytest.raises(GraphError, match="NaN"):
        twin.forward([[np.nan, 0]])
    g.backward()
    assert_same_bits(twin.forward([[1, 2]]), g.forward([[1, 2]]))
    graph.save(tmp_path / "file", twin)
    graph.load(tmp_path / "file", g)


@copiers
@pytest.mark.parametrize("last", [rows(3), poisoned(3)], ids=["updates", "skips"])
def test_waiting_calls_are_copied_with_a_step_or_with_its_optimizers(copied, last):
    options = {"accumulate": 3, "on_nonfinite": "skip"}
    g, other, _ = stateful("native", **options)
    step = g.compile(opts := other.optimizer, weight=g.outputs[1], **options)
    other(**rows(0)), step(**rows(1)), step(**rows(2))
    runs = [(g, opts, step), copied((g, opts, step))]
    twin, twin_opts = copied((g, opts))
    runs.append((twin, twin_opts, twin.compile(twin_opts, weight=twin.outputs[1], **options)))
    results = []
    for each, its_opts, its_step in runs:
        assert its_step.accumulated == 2
        assert each.compile(its_opts, **options).accumulated == (each is not g)
        its_step(**last)
        results.append([*weights(each), *everything(its_opts), each.rng.read()])
    assert_same_bits(results[1:], [results[0]] * 2)


@copiers
def test_a_deep_graph_is_copied(copied):
    b = builder()
    h = x = b.input("x")
    for _ in range(1000):
        h = h + x
    looped = graph.scan(lambda carry, _: (sum([carry] * 1000), None), h, length=1)[0]
    assert copied(b.build(looped)).forward(1.0) == 1001_000


def test_every_op_is_pickled_with_its_gradient():
    for name, record in REGISTRY.items():
        b, inputs = builder(), []

        def declare(x, b=b, inputs=inputs):
            inputs.append(x)
            return b.input(f"x{len(inputs)}", requires_grad=x.dtype.kind == "f")

        sample = next(iter(record.samples(np.random.default_rng(0)))).map(declare)
        g = b.build(record.function(*sample.args, **sample.kwargs))
        results = []
        for each in g, pickled(g):
            outputs = each.forward(*inputs)
            outputs = [*outputs] if isinstance(outputs, tuple) else [outputs]
            if outputs[0].dtype.kind == "f":
                outputs += each.backward(np.ones_like(outputs[0])).values()
            results.append([array.tobytes() for array in outputs])
        assert results[0] == results[1], name


@copiers
def test_a_recurrent_model_with_checkpoints_and_nested_gradients_is_copied(copied):
    b, lstm, gru = builder(), nn.LSTM(2, 3, 2, dropout=0.5), nn.GRU(3, 2)
    u = graph.checkpoint(lambda x: gru(lstm(x)[0])[0], x := b.input("x"))
    g, batch = b.build(ops.grad(ops.exp(u), x).sum()), np.ones((3, 1, 2))
    g.forward(batch)
    runs = [(it.compile(optim.SGD(it.parameters(), 1)), it) for it in (g, copied(g))]
    assert_same_bits(*[[step(batch), *weights(it)] for step, it in runs])


def test_values_and_steps_work_in_a_new_process(tmp_path):
    g = tiny_mlp()
    step = g.compile(optim.AdamW(g.parameters()))
    step(**rows(0))
    w = Parameter([3.0])
    (tmp_path / "file").write_bytes(pickle.dumps((ops.grad(w * w * w.shape[0], w), step)))
    code = """
import pathlib, pickle, sys, graph
from support.models import rows
value, step = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
print(graph.Builder().build(value + 1).forward(), step(**rows(1)).item())
"""
    assert output_of("-c", code, tmp_path / "file") == f"[7.] {step(**rows(1)).item()}\n"


def test_a_shallow_copy_of_a_module_shares_its_members_but_not_its_mode():
    m = nn.Sequential(nn.Linear(1, 1))
    twin, weight = copy.copy(m), copy.copy(m[0].weight)
    twin.training, weight.data = False, [[9]]
    assert twin[0] is m[0] and m.training and m[0].weight.data != 9
