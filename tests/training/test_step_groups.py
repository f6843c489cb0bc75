"""Several graphs as one training step."""

import gc
import weakref

import numpy as np
import pytest
from support.models import assert_same_bits, builder
from support.optimizers import everything

from graph import GraphError, Parameter, Step, ops, optim
from graph.compile.step.group import StepGroup


def heads(**options):
    """Two graphs over one trunk, each with a head of its own, and a parameter that none reaches."""
    b, rng = builder(), np.random.default_rng(0)
    trunk, *own, _ = params = [Parameter(rng.normal(size=(4, 4))) for _ in range(4)]
    x = b.input("x")
    graphs = [b.build(ops.sum(ops.tanh(x @ trunk) @ head)) for head in own]
    opt = optim.AdamW(params, 0.1, weight_decay=0.5, max_grad_norm=1.0)
    return graphs, opt, StepGroup(graphs[0].engine, opt, **options)


def batch(seed, rows=3):
    return np.random.default_rng(seed).normal(size=(rows, 4))


def test_an_update_takes_the_parameters_that_any_call_reached():
    graphs, opt, group = heads(accumulate=4)
    twins, twin_opt, _ = heads()
    steps = [Step(g, group) for g in graphs]
    windows = [(0, 0, 0, 1), (1, 1, 1, 1), (1, 0, 0, 0), (0, 0, 0, 0), (0, 1), (1,), (0, 1, 0, 1)]
    for seed, window in enumerate(windows * 2):
        twin_opt.zero_grad()
        for i, which in enumerate(window):
            assert group.accumulated == i
            x = batch(10 * seed + i, rows=2 + i)
            assert_same_bits(steps[which](x), twins[which].forward(x))
            assert group.updated == (i == 3)
            twins[which].backward(1 / len(window))
        twin_opt.step()
        group.flush()
        assert group.updated == (len(window) < 4)
        assert_same_bits(everything(opt), everything(twin_opt))
    assert [int(opt.state[p]["step"].read()) for p in opt.params] == [14, 10, 12, 0]


def test_the_graphs_share_one_workspace_of_the_largest_size():
    graphs, _, group = heads()
    small, large = [Step(g, group) for g in graphs]
    arena = graphs[0].arena
    small(batch(0))
    before = arena.stats().live_bytes
    large(batch(0, rows=5000))
    small(batch(0))
    growth = large.plan.peak_bytes - small.plan.peak_bytes
    assert abs(arena.stats().live_bytes - before - growth) <= 4096


def test_a_dropped_step_frees_its_plans_and_leaves_its_gradients():
    graphs, opt, group = heads(accumulate=2)
    step, before = Step(graphs[0], group), opt.params[1].data.copy()
    step(batch(0))
    plan = weakref.ref(step.plan)
    gc.disable()
    try:
        del step
        assert plan() is None
    finally:
        gc.enable()
    group.flush()
    assert (opt.params[1].data != before).all()


def test_a_graph_must_suit_its_group():
    graphs, opt, group = heads()
    with pytest.raises(GraphError, match="holds none of this graph's parameters"):
        Step(graphs[0].select(ops.sum(Parameter(np.ones(2)))), group)
    with pytest.raises(GraphError, match="on one engine"):
        Step(builder("numpy").build(ops.sum(opt.params[0])), group)
