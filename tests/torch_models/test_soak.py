"""Very short runs of the PyTorch parts of `make soak`."""

import gc
import weakref

import pytest
import torch
from soak import leaks, torch_faults, torch_loops
from support.processes import ROOT

from graph.torch import compile_step
from graph.torch.tensors.generator import generator_state, undo_draws
from graph.torch.trace import symbols


@pytest.mark.parametrize("make", [torch_loops.WholeStep, torch_loops.Backend])
def test_a_loop_runs(make, tmp_path):
    loop = make(tmp_path)
    for count in 499, 500, 501:
        loop.step(count, shape=0, mode=0)
    leaks.assert_clean(loop.arena)
    assert loop.arena.stats().high_water > 0


@pytest.mark.parametrize("path", ["compile_step", "the backend"])
def test_a_failed_call_leaves_the_generator_and_all_else_as_they_were(path):
    assert torch_faults.every_path([path], stride=1000)["nodes"] == 1


def test_nothing_keeps_the_shape_env_of_a_trace(monkeypatch):
    envs, init = [], symbols.Symbols.__init__
    monkeypatch.setattr(
        symbols.Symbols, "__init__", lambda it: init(it) or envs.append(weakref.ref(it.env))
    )
    step = compile_step(lambda x, y: (x + y).sum())
    assert step(torch.ones(3), torch.ones(3)) == 6
    gc.collect()
    assert envs and not any(env() for env in envs)


def test_every_case_of_the_growth_benchmark_runs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from tenfold.pytorch import CASES

    assert all(case(None, 4)() > 0 for case, _, _ in CASES.values())


def test_the_draws_of_others_are_not_taken_back():
    before = generator_state()
    torch.empty(2, dtype=torch.int64).random_()
    torch.rand(1)
    after = generator_state()
    undo_draws(before, 2)
    assert generator_state().equal(after)
