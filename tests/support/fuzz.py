"""What every random graph must satisfy. The suite runs a few seeds, and the soak many."""

import re

import numpy as np
from support.models import assert_clean, assert_same_bits, grads, weights
from support.plans import assert_sound
from support.random_graphs import random_graph

from graph import GraphError, optim


def check_compiled(seed):
    """Uncompiled with resets at random points, compiled, and compiled into the least memory."""
    (plain, batch), (compiled, _), (squeezed, _) = (random_graph(seed) for _ in range(3))
    rng = np.random.default_rng(seed)
    opts = [optim.SGD(g.parameters(), 0.01, max_grad_norm=1.0) for g in (plain, compiled, squeezed)]
    step = compiled.compile(opts[1])
    for _ in range(3):
        inputs = batch()
        expected = plain.forward(**inputs, parallel=rng.random() < 0.2)
        if rng.random() < 0.5:
            plain.arena.reset(retain=rng.random() < 0.5)
        plain.backward()
        opts[0].step()
        opts[0].zero_grad()
        assert_same_bits(step(**inputs), expected)
        assert_sound(step.plan)
        try:
            squeezed.compile(opts[2], memory_budget=64)(**inputs)
        except GraphError as error:
            least = int(re.search(r"\((\d+) bytes\)", str(error))[1])
        tight = squeezed.compile(opts[2], memory_budget=least)
        assert_same_bits(tight(**inputs), expected)
        assert tight.plan.peak_bytes <= least <= step.plan.peak_bytes
        assert_sound(tight.plan)
        for g in (compiled, squeezed):
            assert_same_bits(weights(g), weights(plain))
            g.arena.reset()
    for g in (plain, compiled, squeezed):
        assert_clean(g.arena)


def check_engines(seed):
    results = []
    for engine in ("native", "numpy"):
        g, batch = random_graph(seed, engine, "float64")
        outputs = g.forward(**batch())
        g.arena.reset(retain=True)
        g.backward()
        results.append([*outputs, *[grad for grad in grads(g) if grad is not None]])
    for ours, reference in zip(*results, strict=True):
        np.testing.assert_allclose(ours, reference, 1e-8, 1e-10, equal_nan=False)
