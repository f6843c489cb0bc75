"""Files that release 0.1 wrote open whole."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import graph
from graph import Builder, GraphError, Parameter, nn, ops, optim

DATA = Path(__file__).parent / "data"


def test_each_part_has_its_value():
    w, frozen = Parameter(np.zeros(3, "float32"), "w"), Parameter(np.zeros(()), "w", False)
    g, opt = Builder().build(ops.sum(ops.dropout(w, 0.5) * frozen)), optim.AdamW([w])
    assert graph.load(DATA / "version-1.safetensors", g, opt) == {"epoch": 2}
    assert (w.data.tolist(), frozen.data, opt.lr) == ([1, 2, 3], 0.5, 0.25)
    assert g.rng.read().tolist() == [7, 11]
    state = {name: state.read().tolist() for name, state in opt.state[w].items()}
    assert state == {"exp_avg": [4, 5, 6], "exp_avg_sq": [7, 8, 9], "step": 11}


def training_run(seed=0):
    """Commit f9ced0e ran this with seed 5 and rates of 0.02 and 0.01, saved it after three of the
    batches, and put the losses of the other three in the metadata."""
    b = Builder(seed=seed)
    x = nn.BatchNorm2d(3)(nn.Conv2d(2, 3, 3)(b.input("x"))).mean(axis=(2, 3))
    hidden = nn.Linear(3, 3)(ops.dropout(ops.tanh(nn.Linear(3, 3)(x)), 0.25))
    g = b.build(ops.cross_entropy(nn.Linear(3, 2, name="head")(hidden), b.input("y")))
    groups = [{"params": g.parameters()[:4], "amsgrad": True}, {"params": g.parameters()[4:]}]
    rng = np.random.default_rng(0)
    batches = [(rng.normal(size=(6, 2, 4, 4)), rng.integers(0, 2, 6)) for _ in range(6)]
    return g, optim.AdamW(groups, betas=(0.8, 0.9), max_grad_norm=1.0), batches


def test_a_run_goes_on_as_it_did_there(path):
    g, opt, batches = training_run()
    saved = graph.load(DATA / "version-1-run.safetensors", g, opt)
    assert not saved.missing and not saved.unexpected
    assert [group["lr"] for group in opt.param_groups] == [0.02, 0.01]

    graph.save(path, g, opt)
    old, new = map(safetensors.numpy.load_file, (DATA / "version-1-run.safetensors", path))
    assert old.pop("pinarena/rng").tolist() == g.rng.read().tolist() == [5, 3]
    assert all(np.array_equal(array, new[key]) for key, array in old.items())
    step = g.compile(opt)
    np.testing.assert_allclose([step(*batch) for batch in batches[3:]], saved["losses"], 1e-5)


def test_its_groups_are_known_only_by_position():
    g, _, _ = training_run()
    opt = optim.AdamW(g.parameters(), lr=0.25, amsgrad=True)
    with pytest.raises(GraphError, match="2 groups of parameters, not 1"):
        graph.load(DATA / "version-1-run.safetensors", g, opt)
    with pytest.warns(UserWarning, match="keeps its own|max_exp_avg_sq"):
        graph.load(DATA / "version-1-run.safetensors", g, opt, strict=False)
    assert opt.lr == 0.25


def layers():
    """Commit f9ced0e pickled these, with their output for `IDS`."""
    return [
        nn.Embedding(4, 3),
        nn.Conv2d(2, 4, 2, padding=1, groups=2, name="conv"),
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        nn.MaxPool2d(2, 1),
        nn.AvgPool2d(2, 1),
        nn.AdaptiveAvgPool2d(2),
        nn.Linear(2, 3),
        nn.LayerNorm(3),
    ]


IDS = np.arange(12).reshape(2, 2, 3) % 4


def test_pickled_layers_open():
    old, expected = pickle.loads((DATA / "version-1-layers.pickle").read_bytes())
    model = nn.Sequential(*old)
    np.testing.assert_allclose(Builder().build(model(IDS)).forward(), expected, 1e-4, 1e-5)
    assert len(model.parameters()) == 9 and old[1].weight.name == "conv.weight"
    assert [*map(repr, old[:3] + old[4:])] == [*map(repr, layers()[:3] + layers()[4:])]
