"""A compiled step has the bits of the uncompiled calls."""

import numpy as np
import pytest
from support.fuzz import check_compiled, check_engines
from support.models import (
    Cube,
    assert_clean,
    assert_same_bits,
    rows,
    tiny_gpt,
    tiny_mlp,
    tokens,
    uncompiled_step,
    weights,
)

import graph
from graph import optim


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_gpt_through_changes_of_lr_batch_mode_and_frozen_layers(engine, checkpoint):
    def run(compiled):
        g = tiny_gpt(engine, dropout=0.1, checkpoint=checkpoint)
        opt = optim.AdamW(g.parameters(), max_grad_norm=0.5, no_decay=lambda p: len(p.shape) < 2)
        step = g.compile(opt) if compiled else uncompiled_step(g, opt)
        losses = []
        for i in range(30 if engine == "native" else 12):
            opt.lr = 0.01 / (1 + i)
            if i in (4, 6):
                g.training = i == 6
            if i in (8, 10):
                opt.params[0].requires_grad = opt.params[5].requires_grad = i == 10
            losses.append(step(**tokens(i, batch=3 + 2 * (i % 7 == 3))))
        assert_clean(g.arena)
        return [*losses, *weights(g)]

    assert_same_bits(run(True), run(False))


@pytest.mark.parametrize("count", [2, 3])
def test_accumulate_updates_with_the_mean(count):
    ours, plain = tiny_mlp(Cube), tiny_mlp(Cube)
    options = {"lr": 0.1, "momentum": 0.9, "max_grad_norm": 0.3}
    step = ours.compile(optim.SGD(ours.parameters(), **options), accumulate=count)
    opt = optim.SGD(plain.parameters(), **options)
    for i in range(4 * count):
        batch = rows(i, batch=2 + i % 2)
        with pytest.raises(graph.GraphError, match="out of range"):
            step(x=batch["x"], y=batch["y"] + 3)  # a failed call is not counted
        assert_same_bits(step(**batch), plain.forward(**batch))
        plain.backward()
        if (i + 1) % count == 0:
            for p in plain.parameters():
                p.grad /= np.float32(count)
            opt.step()
            opt.zero_grad()
        assert_same_bits(weights(ours), weights(plain))
    assert all(p.grad is None for p in ours.parameters())


def test_any_thread_count():
    def run(threads):
        graph.set_num_threads(threads)
        g = tiny_gpt(width=96, context=48, dropout=0.1)
        step = g.compile(optim.AdamW(g.parameters(), max_grad_norm=1.0))
        losses = [step(**tokens(0, batch=7, time=45))]
        graph.set_num_threads(threads % 3 + 1)
        return [*losses, step(**tokens(1, batch=7, time=45)), *weights(g)]

    default = graph.get_num_threads()
    try:
        expected = run(1)
        for threads in (2, 3, 8):
            assert_same_bits(run(threads), expected)
    finally:
        graph.set_num_threads(default)


@pytest.mark.parametrize(
    "seed", [*range(20), *[pytest.param(it, marks=pytest.mark.slow) for it in range(20, 60)]]
)
def test_random_graphs_compiled_against_uncompiled(seed):
    check_compiled(seed)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_native_against_numpy(seed):
    check_engines(seed)
