"""A step's waiting calls: their weights, and their way through a checkpoint."""

import io
from functools import partial

import pytest
import torch
from support.twins import batch, regression, small_network
from torch import optim

from graph import GraphError
from graph.torch import compile_step


def started(kind, seed=0, **options):
    torch.manual_seed(seed)
    model = small_network()
    model[0].weight.data = model[0].weight.T.contiguous().T
    opt = kind(model.parameters(), lr=0.1)
    return model, opt, compile_step(partial(regression, model), opt, **options)


def rows(x, y):
    return len(x)


@pytest.mark.parametrize("kind", [optim.SGD, optim.ASGD])
def test_the_mean_by_weight_is_the_gradient_of_one_large_batch(kind):
    model, _, step = started(kind, accumulate=3, weight=rows)
    twin, twin_opt, _ = started(kind)
    for sizes in (1, 7, 2), (6, 2):
        x, y = batch(rows=sum(sizes))
        for part in zip(x.split(sizes), y.split(sizes)):
            step(*part)
        step.flush()
        twin_opt.zero_grad()
        regression(twin, x, y).backward()
        twin_opt.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("end", ["call", "flush"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam])
def test_waiting_calls_resume_from_a_state_dict(kind, end):
    options = {"accumulate": 2, "weight": rows, "on_nonfinite": "skip"}
    first, second, file = started(kind, **options), started(kind, 1, **options), io.BytesIO()
    x, y = batch()
    for inputs in x * torch.nan, x, x, x + 1, x + 2:
        first[2](inputs, y)
    torch.save([it.state_dict() for it in first], file)
    file.seek(0)
    for it, state in zip(second, torch.load(file)):
        it.load_state_dict(state)
    for _, _, step in first, second:
        assert (step.accumulated, step.skipped, step.grad_norm) == (1, 1, first[2].grad_norm)
    for _, _, step in first, second:
        step(*batch(1, rows=2)) if end == "call" else step.flush()
        assert (step.accumulated, step.skipped) == (0, 1)
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


def test_what_cannot_take_effect_is_refused():
    model, _, step = started(optim.SGD, accumulate=2)
    step(*batch())
    state = step.state_dict()
    with pytest.raises(GraphError, match="need a step with accumulate=2 and no weight"):
        started(optim.SGD, accumulate=3)[2].load_state_dict(state)
    with pytest.raises(GraphError, match=r"parameter 0 has shape \(1,\)"):
        step.load_state_dict(state | {"sums": {0: torch.ones(1)}})
    with pytest.raises(GraphError, match="takes what the state_dict of a compiled step"):
        step.load_state_dict(model.state_dict())
    for name in "accumulate", "max_grad_norm", "optimizer":
        with pytest.raises(GraphError, match=f"{name} cannot be changed: call compile_step"):
            setattr(step, name, 1)
    assert step.accumulated == 1
    for kind, weight, message in [
        (optim.SGD, 3, "weight must be a function"),
        (optim.SGD, lambda x, y: y, "weight must return one number"),
        (optim.SGD, lambda x, y: -1, "weight is negative"),
        (optim.LBFGS, rows, "cannot have a weight"),
    ]:
        with pytest.raises(GraphError, match=message):
            started(kind, weight=weight)[2](*batch())
