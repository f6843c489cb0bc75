"""Bfloat16 parameters train from a float32 master, in state that stays PyTorch's."""

import copy
import io
from functools import partial

import pytest
import torch
from support.twins import batch, regression, small_network
from torch import nn, optim

from graph import GraphError
from graph.torch import compile_step
from graph.torch.step.optimizers.upper_halves import whole_floats

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=1e-4),
    "SGD with dampening": partial(optim.SGD, lr=1e-4, momentum=0.9, dampening=0.5),
    "Adam": partial(optim.Adam, lr=1e-4, amsgrad=True, foreach=True),
    "fused AdamW": partial(optim.AdamW, lr=1e-4, fused=True),
    "RMSprop": partial(optim.RMSprop, lr=1e-4, momentum=0.5, centered=True),
    "Adagrad": partial(optim.Adagrad, lr=2e-3, initial_accumulator_value=0.5),
}
each_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
exactly = partial(torch.testing.assert_close, rtol=0, atol=0)


def slopes(count):
    """The gradients of `(p * slope).sum()`, which are exact in bfloat16."""
    return (1 + torch.rand(count, 3, 5, generator=torch.Generator().manual_seed(0))).bfloat16()


def on_a_slope(kind, dtype=torch.bfloat16, **options):
    p = nn.Parameter(torch.ones(5, 3, dtype=dtype).T)
    optimizer = kind([p])
    return p, optimizer, compile_step(lambda slope: (p * slope).sum(), optimizer, **options)


def plainly(optimizer, grad):
    (p,) = optimizer.param_groups[0]["params"]
    p.grad = torch.empty_like(p).copy_(grad)
    optimizer.step()


def in_float32(optimizer):
    (own,) = optimizer.state.values()
    return {name: t if name == "step" else whole_floats(t) for name, t in own.items()}


@each_optimizer
def test_a_thousand_small_updates_are_those_of_float32(kind):
    (p, optimizer, step), (twin, reference, _) = on_a_slope(kind), on_a_slope(kind, torch.float32)
    address = p.data_ptr()
    for slope in slopes(1000):
        step(slope)
        plainly(reference, slope)
    state = in_float32(optimizer)
    master = state.pop("float32_master")
    assert p.data_ptr() == address and p.grad is None and p.max() < 0.95
    exactly(p.detach(), master.bfloat16())
    torch.testing.assert_close(master, twin.detach())
    torch.testing.assert_close(state, reference.state[twin], rtol=1e-5, atol=1e-5)


@each_optimizer
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_run_that_is_resumed_has_the_same_bits(kind, accumulate):
    (p, optimizer, step), file = on_a_slope(kind, accumulate=accumulate), io.BytesIO()
    [*map(step, slopes(20))]
    torch.save([p.detach(), optimizer.state_dict(), step.state_dict()], file)
    [*map(step, slopes(20))]
    file.seek(0)
    weight, state, progress = torch.load(file)
    q, other, resumed = on_a_slope(kind, accumulate=accumulate)
    q.data = weight.contiguous()  # another layout keeps the lower halves too
    other.load_state_dict(state)
    resumed.load_state_dict(progress)
    [*map(resumed, slopes(20))]
    exactly([q, in_float32(other)], [p, in_float32(optimizer)])


@each_optimizer
def test_it_takes_turns_with_a_plain_step(kind):
    kind = partial(kind, lr=0.05)
    (p, optimizer, step), (twin, reference, _) = on_a_slope(kind), on_a_slope(kind, torch.float32)
    for at, slope in enumerate(slopes(8) * torch.arange(1, 6)):
        plainly(optimizer, slope) if at in (0, 3, 4, 7) else step(slope)
        plainly(reference, slope)
        close = partial(torch.testing.assert_close, rtol=2**-5, atol=2**-6, check_dtype=False)
        close(p, twin)
        close(
            {name: optimizer.state[p][name] for name in reference.state[twin]},
            reference.state[twin],
        )
    copied = copy.deepcopy(optimizer)
    for it in (copied, optimizer):
        plainly(it, slope)
    exactly(copied.state_dict()["state"], optimizer.state_dict()["state"])


def test_weights_that_are_assigned_take_the_place_of_the_master():
    p, _, step = on_a_slope(OPTIMIZERS["SGD"])
    step(slopes(1)[0])
    p.data.fill_(3)
    step(slopes(1)[0])
    assert (p == 3).all()


@pytest.mark.parametrize("kind", [optim.SGD, partial(optim.ASGD, lambd=0)])
def test_accumulated_gradients_are_summed_and_clipped_in_float32(kind):
    p, _, step = on_a_slope(partial(kind, lr=1), accumulate=300, max_grad_norm=0.5)
    slope = slopes(1)[0]
    for _ in range(300):  # a sum in bfloat16 would stop growing at 256 or 512
        step(slope)
    norm = slope.float().norm()
    assert step.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(p.detach(), (1 - slope.float() * 0.5 / norm).bfloat16())


def test_another_optimizer_gets_bfloat16_gradients_and_runs_its_own_step():
    kind = partial(optim.NAdam, lr=0.1)
    (p, optimizer, step), (twin, reference, _) = on_a_slope(kind), on_a_slope(kind)
    for slope in slopes(3):
        step(slope)
        plainly(reference, slope)
    exactly([p, p.grad, optimizer.state[p]], [twin, twin.grad, reference.state[twin]])


def test_a_step_follows_its_model_from_one_dtype_to_another():
    torch.manual_seed(0)
    model = small_network()
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    step, losses = compile_step(partial(regression, model), optimizer), []
    for dtype in (torch.float32, torch.bfloat16, torch.float32, torch.bfloat16):
        model.to(dtype)
        x, y = [t.to(dtype) for t in batch()]
        if losses:
            with pytest.raises(GraphError, match="load its own state_dict"):
                step(x, y)
            optimizer.load_state_dict(optimizer.state_dict())
        expected = regression(model, x, y)
        losses += [step(x, y) for _ in range(5)]
        torch.testing.assert_close(losses[-5], expected)
    assert losses[-1] < losses[-6] < losses[-11] < losses[-16]
