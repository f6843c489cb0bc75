"""The work of planning follows the size of the graph. It is counted in calls, and not timed."""

import cProfile

import numpy as np
from support.models import Cube, assert_same_bits, builder, statistics
from support.replays import replayed, walking

from graph import Node, nn, optim
from graph.compile.passes import early_updates

ROWS = np.zeros((4, 2), "float32")


def calls(run):
    profile = cProfile.Profile()
    profile.runcall(run)
    return sum(it.callcount for it in profile.getstats())


def test_many_small_updates_wait_for_one_bucket(monkeypatch):
    def planning(layers):
        monkeypatch.setattr(early_updates, "_BUCKET_BYTES", 8 * layers)
        x = (b := builder()).input("x")
        for _ in range(layers):
            x = nn.Linear(2, 2)(x)
        g = b.build(x.sum())
        step = g.compile(optim.AdamW(g.parameters()))
        return calls(lambda: step(ROWS))

    assert planning(120) < 4.2 * planning(30)


def normalised(layers, last=Cube):
    x = (b := builder()).input("x")
    for layer in range(layers):
        x = b.add((last if layer == layers - 1 else Cube)(), nn.BatchNorm1d(2)(x))
    return b.build(x.sum())


def test_many_custom_nodes_among_running_statistics():
    def planning(layers):
        (g := normalised(layers)).forward(ROWS)
        return calls(lambda: g.forward(ROWS))

    assert planning(40) < 4.2 * planning(10)


def test_a_late_hand_over_commits_the_statistics_of_every_layer():
    class Shrinking(Node):
        rows = 4

        def forward(self, x):
            return x[: Shrinking.rows]

        def backward(self, grad, x):
            return (None,)

    g, twin = normalised(4, Shrinking), walking(normalised(4, Shrinking))
    for seed, Shrinking.rows in enumerate([4, 4, 4, 3]):
        x = np.random.default_rng(seed).normal(size=ROWS.shape).astype("float32")
        assert_same_bits(g.forward(x), twin.forward(x))
        assert replayed(g) == (seed in (1, 2))
        assert_same_bits(statistics(g), statistics(twin))
