"""What a warm call costs, and which calls get to be warm."""

import gc
import sys
import weakref

import numpy as np
import pytest
from support.models import (
    Cube,
    assert_same_bits,
    builder,
    rows,
    tiny_gpt,
    tiny_mlp,
    tokens,
)
from support.replays import replayed

import graph
from graph import Builder, GraphError, ops, optim
from graph.compile.plan import cache
from graph.engines import _kernels
from graph.engines.native import HAS_FMA


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, arg: calls.append(event) if "call" in event else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


def warm_calls(function):
    for _ in range(4):
        function()
    return python_calls(function)


def training_step(g, opt, batch):
    def step():
        opt.zero_grad()
        g.forward(**batch)
        g.backward()
        opt.step()

    return step


def test_python_calls_do_not_grow_with_the_nodes():
    counts = []
    for layers in (1, 5):
        g = tiny_gpt(layers=layers, dropout=0.1, checkpoint=True)
        opt = optim.AdamW(g.parameters(), max_grad_norm=1.0)
        counts.append(warm_calls(training_step(g, opt, tokens(0))))
        counts.append(warm_calls(lambda step=g.compile(backward=True): step(**tokens(0))))  # noqa: B008
    assert counts[:2] == counts[2:]


@pytest.mark.parametrize("compiled", [False, True])
def test_what_happens_to_one_graph_costs_another_nothing(compiled):
    g, other, batch = tiny_mlp(), tiny_mlp(), rows(0)
    opt = optim.SGD(g.parameters())
    step = g.compile(opt)
    run = (lambda: step(**batch)) if compiled else training_step(g, opt, batch)
    sharing = builder().build(*g.outputs)
    usual = warm_calls(run)
    other.training = False
    other.parameters()[0].requires_grad = False
    other.forward(**batch), sharing.forward(**batch)
    assert python_calls(run) <= usual + 3  # to tell `graph.provenance` that it ran last


@pytest.mark.parametrize("accumulate", [None, 1, 3])
def test_alternating_shapes_modes_and_phases_stay_on_the_fast_path(accumulate):
    g, batches = tiny_gpt(dropout=0.1), [tokens(0, batch=1), tokens(0, batch=2)]
    opt = optim.SGD(g.parameters())
    step = g.compile(opt, accumulate=accumulate or 1)
    runs = [
        (lambda batch=batch: step(**batch)) if accumulate else training_step(g, opt, batch)
        for batch in batches
    ]
    steady, counts = warm_calls(runs[0]), []
    for turn in range(60):
        g.training = turn % 4 < 2
        counts.append(python_calls(runs[turn % 2]))
    assert max(counts[-12:]) <= steady + 2


def test_shapes_that_never_recur_are_not_recorded_and_the_cache_is_bounded():
    g = tiny_mlp()
    for batch in range(1, 400):
        g.forward(**rows(0, batch))
    assert not g._cache.plans
    for batch in range(1, 2 * cache.MAX_PLANS):
        g.forward(**rows(0, batch)), g.forward(**rows(0, batch))
    assert len(g._cache.plans) == cache.MAX_PLANS
    assert len(g._cache._sightings) <= 256
    for _ in range(20):
        g.forward(**rows(0, 1000))
    assert replayed(g)
    assert len(g._cache.plans) == cache.MAX_PLANS


def test_a_loop_over_more_shapes_than_fit_stops_recording():
    g, batches = tiny_mlp(), [rows(0, batch) for batch in range(1, cache.MAX_PLANS + 9)]
    kept = []
    for _ in range(40):
        for batch in batches:
            g.forward(**batch)
        kept.append(list(g._cache.plans.values()))
    assert kept[1] == kept[-1]


def test_a_replay_needs_no_more_memory_than_the_walk():
    g, batch, peaks = tiny_gpt(layers=3, context=32, dropout=0.1), tokens(0, batch=8, time=32), []
    for _ in range(3):
        g.forward(**batch), g.backward()
        peaks.append(g.arena.stats().live_high_water)
    assert peaks[0] == peaks[2]


def test_a_warm_graph_is_freed_even_if_its_node_refers_to_it():
    node = Cube()
    node.graph = g = tiny_mlp(lambda: node)  # noqa: F821
    for _ in range(3):
        g.forward(**rows(0))
    arena, gone = g.arena, weakref.ref(g)
    del g, node
    gc.collect()
    assert gone() is None
    assert arena.stats().live_bytes == 0


def test_each_engine_has_its_own_threads_and_instruction_set():
    def exponentials():
        b = Builder()
        return b.build(ops.exp(b.input("x")))

    x = np.linspace(-5, 5, 4096, dtype="float32")
    usual, special = exponentials(), exponentials()
    step = special.compile()
    expected = [special.forward(x), special.forward(x), step(x)][0]
    special.engine.threads, special.engine.isa = 3, "generic"
    results = [special.forward(x), special.forward(x), step(x)]
    assert_same_bits(usual.forward(x), expected)
    assert_same_bits(results[1:], results[:1] * 2)
    assert (results[0] != expected).any() == (HAS_FMA[_kernels.isa()] != HAS_FMA["generic"])
    ran = {"engine": "native", "device": "cpu", "isa": "generic", "threads": 3}
    ran["portable_bits"] = HAS_FMA["generic"]
    assert special.provenance() == step.provenance() == ran
    assert usual.provenance() == graph.provenance() != ran
    with pytest.raises(GraphError, match="'sve9' is not available"):
        special.engine.isa = "sve9"
