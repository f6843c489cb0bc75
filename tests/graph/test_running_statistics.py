"""Batch norm's running statistics: the one state that a forward pass changes."""

import numpy as np
import pytest
from support.models import (
    assert_same_bits,
    builder,
    grads,
    images,
    statistics,
    tiny_cnn,
    uncompiled_step,
    weights,
)

import graph
from graph import GraphError, checkpoint, nn, ops, optim

BATCHES = [images(0), images(1), images(2, batch=3), images(3)]


def compiled_step(g, opt):
    return g.compile(opt)


def adamw(g):
    return optim.AdamW(g.parameters(), lr=0.05)


def train(g, make_step, batches=BATCHES):
    step = make_step(g, adamw(g))
    return [[step(**batch), *weights(g)] for batch in batches]


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": 0.7, "eps": 0.1}, {"affine": False}, {"track_running_stats": False}],
    ids=str,
)
def test_training_and_then_evaluation_follow_pytorch(engine, options):
    torch = pytest.importorskip("torch")
    g, layers = tiny_cnn(engine=engine, dtype="float64", **options), {}
    for i in range(3):
        layers[f"conv{i}"] = torch.nn.Conv2d(4, 4, 3, padding=1, bias=False)
        layers[f"norm{i}"], layers[f"relu{i}"] = torch.nn.BatchNorm2d(4, **options), torch.nn.ReLU()
    twin = torch.nn.ModuleDict(layers).double()
    theirs = twin.state_dict()
    ours = {p.name: p for p in g.schedule.parameters.values()}
    assert list(ours) == list(theirs)
    for i in range(3):
        theirs[f"conv{i}.weight"].copy_(torch.tensor(ours[f"conv{i}.weight"].data))

    step, opt = g.compile(optim.SGD(g.parameters(), 0.1)), torch.optim.SGD(twin.parameters(), 0.1)
    for seed, training in enumerate([True, True, False, True, False]):
        g.training, batch = training, images(seed, batch=2 + seed, dtype="float64")
        x = torch.nn.Sequential(*twin.values()).train(training)(torch.tensor(batch["x"]))
        loss = torch.nn.functional.cross_entropy(x.mean((2, 3)), torch.tensor(batch["y"]))
        opt.zero_grad()
        loss.backward()
        opt.step()
        np.testing.assert_allclose(step(**batch), loss.item(), 1e-12)
        for name, p in ours.items():
            np.testing.assert_allclose(p.data, theirs[name], 1e-10, 1e-13, err_msg=name)


def test_evaluation_changes_nothing_and_takes_each_image_alone():
    b, x = builder(), images(0)["x"]
    g = b.build(nn.BatchNorm2d(4)(b.input("x")))
    g.forward(x)
    g.training, before = False, statistics(g)
    assert all((statistic != initial).all() for statistic, initial in zip(before, (0, 1)))
    assert_same_bits(g.compile()(x[2:3, :, :1, :1]), g.forward(x)[2:3, :, :1, :1].copy())
    assert_same_bits(statistics(g), before)


def test_compiling_changes_no_bit():
    assert_same_bits(train(tiny_cnn(), compiled_step), train(tiny_cnn(), uncompiled_step))


@pytest.mark.parametrize("make_step", [compiled_step, uncompiled_step])
def test_a_checkpoint_updates_them_once(make_step):
    assert_same_bits(train(tiny_cnn(checkpoint), make_step), train(tiny_cnn(), make_step))


def test_a_budget_updates_them_once():
    batch, free, tight = images(0, batch=64, side=32), tiny_cnn(), tiny_cnn()
    whole = free.compile(adamw(free))
    loss = whole(**batch)
    step = tight.compile(adamw(tight), memory_budget=int(0.85 * whole.plan.peak_bytes))
    assert_same_bits([step(**batch), *weights(tight)], [loss, *weights(free)])
    assert any(it.repeat for it in step.plan.trace.instructions)


@pytest.mark.parametrize("make_step", [compiled_step, uncompiled_step])
def test_a_failed_step_leaves_them_as_they_were(make_step):
    g = tiny_cnn()
    step = make_step(g, adamw(g))
    for batch, expected in zip(BATCHES, train(tiny_cnn(), make_step)):
        before = weights(g)
        with pytest.raises(GraphError, match="target"):
            step(**batch | {"y": batch["y"] + 4})
        assert_same_bits(weights(g), before)
        assert_same_bits([step(**batch), *weights(g)], expected)


def test_a_resumed_run_has_the_same_bits(tmp_path):
    first, second = tiny_cnn(), tiny_cnn()
    step = first.compile(opt := adamw(first))
    for batch in BATCHES[:2]:
        step(**batch)
    graph.save(tmp_path / "run", first, opt)
    graph.load(tmp_path / "run", second, opt := adamw(second))
    resumed = train(second, lambda g, _: g.compile(opt), BATCHES[2:])
    assert_same_bits(resumed, train(tiny_cnn(), compiled_step)[2:])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_that_is_called_twice_updates_them_in_order(compiled):
    x, y = images(0)["x"], images(1)["x"]
    b, shared, plain = builder(), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
    twice = b.build(shared(b.input("x")), shared(b.input("y")))
    (twice.compile() if compiled else twice.forward)(x, y)
    b = builder()
    once = b.build(plain(b.input("x")))
    once.forward(x)
    once.forward(y)
    assert_same_bits(statistics(twice), statistics(once))


def test_training_between_the_passes_of_an_evaluation_leaves_its_gradients():
    def gradients(interrupted):
        b, norm = builder(), nn.BatchNorm2d(4)
        g = b.build(ops.sum(norm(b.input("x")) ** 2))
        trainer, g.training = g.select(*g.outputs), False
        g.forward(images(0)["x"])
        if interrupted:
            trainer.forward(images(1)["x"])
        g.backward()
        return grads(g)

    assert_same_bits(gradients(True), gradients(False))


def test_an_empty_batch_leaves_them_as_they_were():
    b = builder()
    g = b.build(nn.BatchNorm2d(4)(b.input("x")))
    before = statistics(g)
    assert g.forward(images(0, batch=0)["x"]).shape == (0, 4, 7, 7)
    assert_same_bits(statistics(g), before)
