"""Gradients that are not finite, the gradient norm, and `flush`."""

import warnings

import numpy as np
import pytest
from support.models import assert_same_bits, builder, rows, tiny_mlp
from support.nonfinite import check_default, check_skips, poisoned, stateful
from support.optimizers import COMPILED, linear

from graph import GraphError, Parameter, ops, optim

ENGINES = pytest.mark.parametrize("engine", ["native", "numpy"])
pytestmark = pytest.mark.filterwarnings("error")


@ENGINES
@pytest.mark.parametrize(("choice", "accumulate"), [("skip", 1), ("raise", 1), ("skip", 3)])
def test_all_state_stays_as_it_was(engine, choice, accumulate):
    check_skips(engine, choice, accumulate)


@ENGINES
@COMPILED
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_optimizer_that_clips_skips_with_a_warning(engine, compiled, bad):
    check_default(engine, compiled, bad)


@pytest.mark.parametrize(("clip", "choice"), [(None, None), (1.0, "ignore"), (None, "ignore")])
def test_ignoring(clip, choice):
    w = Parameter(np.ones(2))
    step = linear(optim.SGD([w], max_grad_norm=clip), True, on_nonfinite=choice)
    step(np.array([np.nan, 1]))
    assert np.isnan(w.data[0]) and step.skipped == 0
    assert step.grad_norm is None if choice is None else np.isnan(step.grad_norm)


def test_a_warning_that_is_an_error_leaves_a_step_that_works():
    w = Parameter(np.array([0.0, 1.0]))
    step = builder().build(ops.sqrt(w).sum()).compile(optim.SGD([w], 1.0, max_grad_norm=9.0))
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning, match="counts these"):
        warnings.simplefilter("error")
        step()
    with pytest.raises(GraphError, match="no update to time"):
        step.profile()
    w.data = [1.0, 1.0]
    step()
    assert step.skipped == 1 and w.data.tolist() == [0.5, 0.5]


def test_a_bad_index_is_not_taken_for_a_skip():
    g = tiny_mlp()
    step = g.compile(optim.SGD(g.parameters()), on_nonfinite="skip")
    with pytest.raises(GraphError, match="target 7 is out of range"):
        step(**rows(0) | {"y": np.full(4, 7)})
    assert step.skipped == 0


@ENGINES
def test_the_norm_is_that_of_the_mean_over_all_optimizers_before_clipping(engine):
    opts = [optim.SGD([Parameter(np.zeros(1))], 1.0, max_grad_norm=it) for it in (0.5, None)]
    step = linear(opts, True, engine, accumulate=2)
    step(np.array([2.0]), np.array([8.0]))
    step.profile(np.ones(1), np.ones(1), repeat=1)
    assert step.grad_norm is None
    step(np.array([4.0]), np.array([0.0]))
    assert step.grad_norm == 5
    np.testing.assert_allclose([opt.params[0].data[0] for opt in opts], [-0.5, -4], 1e-6)


@ENGINES
def test_flush_equals_a_shorter_accumulation(engine):
    _, step, state = stateful(engine, accumulate=10**9)
    _, twin, twin_state = stateful(engine, accumulate=3)
    step.flush()
    for i in range(6):
        step(**rows(i))
        twin(**rows(i))
        if i % 3 == 2:
            step.flush()
            step.flush()
            assert step.accumulated == 0 and step.grad_norm == twin.grad_norm
            assert_same_bits(state(), twin_state())
    step(**poisoned(0))
    with pytest.warns(RuntimeWarning, match="skipped"):
        step.flush()
    assert (step.skipped, step.accumulated) == (1, 0)
    assert_same_bits(state(), twin_state())


def test_bad_choices():
    g = tiny_mlp()
    for choice in ("warn", True, ["skip"]):
        with pytest.raises(GraphError, match='must be "raise", "skip" or "ignore"'):
            g.compile(optim.SGD(g.parameters()), on_nonfinite=choice)
    with pytest.raises(GraphError, match="on_nonfinite needs an optimizer"):
        g.compile(backward=True, on_nonfinite="skip")
