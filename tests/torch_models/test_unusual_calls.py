"""Negated and empty tensors, and changing settings, in both entrances."""

import pytest
import torch
from support.meddling import MOMENTS, meddling

from graph.torch import compile_step


def test_a_warm_step_applies_the_negative_bit():
    step, x = compile_step(lambda x: x * 2), torch.tensor([1.0, -2.0])
    for _ in range(3):
        assert step(x).tolist() == [2, -4]
        assert step(torch._neg_view(x)).tolist() == [-2, 4]


@pytest.mark.parametrize(
    "join",
    [
        lambda w, empty: torch.cat([w, empty]),
        lambda w, empty: torch.cat([empty.flatten(), w], 1),
        lambda w, empty: w.scatter_add(0, empty.long(), empty),
        lambda w, empty: w.masked_scatter(w < 0, empty),
    ],
)
def test_what_made_an_empty_operand_gets_a_gradient_of_zeros(join):
    def loss(scale, w):
        return join(w, torch.ones(0, 3) * scale).square().sum()

    scale, w = torch.ones((), requires_grad=True), torch.ones(2, 3, requires_grad=True)
    torch.compile(loss, backend="pinarena")(scale, w).backward()
    assert scale.grad == 0 and (w.grad == 2).all()
    compile_step(lambda: loss(scale, w), torch.optim.SGD([scale, w], 0.5, weight_decay=1))()
    assert scale == 0.5


@pytest.mark.parametrize("moment", MOMENTS)
def test_settings_change_while_a_plan_is_made(moment):
    x = torch.randn(2, 2, 128, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x).sum()

    def run(moment):
        torch.compiler.reset()
        step, function = compile_step(attend), torch.compile(attend, backend="pinarena")
        for it in (moment, None):
            with meddling(it):
                loss = step(x.detach())
            with meddling(it):
                (grad,) = torch.autograd.grad(function(x), x)
        return loss, grad

    assert all(map(torch.equal, run(moment), run(None)))
