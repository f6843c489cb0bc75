"""Backward hooks are called at every step, with real tensors, as eager PyTorch calls them."""

from functools import partial

import pytest
import torch
from support.lowered import assert_like_eager, leaf, run_lowered
from torch import nn
from torch.autograd import grad

from graph import GraphError


def assert_same_calls(calls):
    """Eager PyTorch made the first half."""
    half = len(calls) // 2
    assert half
    torch.testing.assert_close(calls[half:], calls[:half], rtol=1e-4, atol=1e-5)


def test_hooks_see_the_whole_gradient_in_their_order_and_may_change_it():
    calls = []

    def fn(x):
        h = x.sin()
        early = h * 3
        h.register_hook(lambda g: g.clamp(-1, 1))
        h.register_hook(lambda g: calls.append(g.norm().item()))
        h.register_hook(lambda g: g * 0).remove()
        h.register_hook(lambda g: g + 1)
        x.register_hook(lambda g: calls.append(g) or -g)
        late = h.mul_(2).exp()  # the hooks stay with the earlier value
        late.register_hook(torch.abs)
        return early, late

    assert not assert_like_eager(fn, leaf(3, 2)).fallbacks
    assert_same_calls(calls)


@pytest.mark.parametrize("static", [True, False])
def test_a_hook_may_hold_traced_tensors_and_sizes_even_later_ones(static):
    class Masked(nn.Module):
        def forward(self, x):
            h, rows = x * 2, x.shape[0]
            h.register_hook(lambda g: g * (mask + y.detach()) / rows)
            h.register_hook(partial(torch.mul, x.detach()))
            pair = h.detach(), 3
            h.register_hook(lambda g, pair=pair: g + pair[0] * pair[1])
            h.register_hook(self.scaled)
            mask, y = h.abs() > 1, h.sin()
            self.scale = y.detach().mean()
            return y

        def scaled(self, g):
            return g * self.scale

    model = Masked()

    def fn(x):
        vars(model).pop("scale", None)
        return model(x)

    assert_like_eager(fn, leaf(3, 2), static=static)


def test_a_hook_is_called_though_nothing_before_it_trains():
    calls = []

    def fn(x, w):
        x = (x + 1).requires_grad_()
        x.register_hook(calls.append)
        return x.sin() @ w

    assert_like_eager(fn, leaf(3, 2).detach(), leaf(2))
    assert_same_calls(calls)


def test_grad_calls_the_hooks_that_are_registered_at_the_time():
    calls = []

    def fn(x):
        h = x.sin()
        y = h.exp().sum()
        passing = h.register_hook(lambda g: calls.append(g.detach()) or g * g)
        found = grad(y, (h, x), create_graph=True)
        passing.remove()
        h.register_hook(lambda g: calls.append(g) or g * 3)
        return y, found

    assert_like_eager(fn, leaf(3))
    assert_same_calls(calls)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("tracked", [True, False])
def test_the_hooks_of_modules_and_parameters(tracked):
    class Pair(nn.Linear):
        def forward(self, x, label, shift):
            return super().forward(x) + shift, label, x.cos()

    calls, model = [], Pair(2, 2)
    model.register_forward_hook(lambda m, args, _: setattr(m, "seen", args[0].detach()))
    model.register_full_backward_pre_hook(lambda m, out: (out[0] * m.seen, *out[1:]))
    model.register_full_backward_hook(lambda m, into, out: calls.append((into, out)))
    if tracked:
        model.register_full_backward_hook(lambda m, into, out: (into[0] * 5, *into[1:]))
    model.weight.register_hook(lambda g: calls.append(g))

    def fn(x):
        vars(model).pop("seen", None)
        return model(x, None, torch.ones(2))[0] @ model.weight * model.bias

    x = leaf(3, 2).detach().requires_grad_(tracked)
    assert_like_eager(lambda x, w: fn(x) * w, x, leaf(2))
    calls[:] = sorted(calls[:2], key=torch.is_tensor) + sorted(calls[2:], key=torch.is_tensor)
    assert_same_calls(calls)


def test_a_hook_that_changes_the_shape_is_an_error():
    def fn(x):
        (h := x.sin()).register_hook(lambda g: g[:1])
        return h

    with pytest.raises(GraphError, match=r"returned the shape \(1,\) for a gradient of \(3,\)"):
        run_lowered(fn, (leaf(3),))
