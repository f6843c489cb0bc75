"""A `torch.autograd.Function` has the backward that its author wrote."""

import numpy as np
import pytest
import torch
from support.lowered import assert_like_eager, leaf, run_lowered
from torch.autograd import Function, grad
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import CheckpointFunction

from graph import GraphError


def function(forward, backward=None, **members):
    """The `apply` of a new class."""
    members |= {"forward": forward} | ({"backward": backward} if backward else {})
    return type("Custom", (Function,), {n: staticmethod(it) for n, it in members.items()}).apply


def keep(ctx, result, *saved):
    ctx.save_for_backward(*saved)
    return result


straight_through = function(lambda ctx, x: x.round(), lambda ctx, g: g)
exp = function(lambda ctx, x: keep(ctx, y := x.exp(), y), lambda ctx, g: g * ctx.saved_tensors[0])
cube = function(
    lambda x, scale=2.0: scale * x**3,
    lambda ctx, g: (g * 7 * ctx.saved_tensors[0] ** 2, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


class Reversed(Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.alpha, ctx.rows = alpha, x.shape[0]
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g.neg() * ctx.alpha / ctx.rows * torch.tensor([1.0, 2.0, 3.0]), None


class Several(Function):
    @staticmethod
    def forward(ctx, x, label, w, frozen):
        ctx.mask, signs = x > 0, x.sign()
        ctx.mark_non_differentiable(signs)
        ctx.save_for_backward(x.softmax(-1), None)
        return x * w, label, signs, x.argmax(), x + frozen

    @staticmethod
    def backward(ctx, first, label, signs, index, last):
        assert ctx.needs_input_grad == (True, False, True, False) and label is None
        probabilities = ctx.saved_tensors[0].mul_(2)
        first = first.clone().masked_fill_(ctx.mask, 0)
        return (first + last + signs).double() * probabilities, None, first, None, None


class ClampInPlace(Function):
    @staticmethod
    def forward(ctx, x, calls):
        ctx.mark_dirty(x)
        calls += 1
        return keep(ctx, x.clamp_(min=0), x)

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0] + 1), None


class Recomputed(Function):
    @staticmethod
    def forward(ctx, x, w):
        return keep(ctx, (x @ w).tanh(), x, w)

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            x, w = (t.detach().requires_grad_() for t in ctx.saved_tensors)
            return grad((x @ w).tanh(), (x, w), 2 * g)


class Taped(Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = ctx.x.sin() * ctx.x
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, g):
        return grad(ctx.y, ctx.x, 3 * g)


@pytest.mark.parametrize("static", [True, False])
def test_the_users_backward_runs_on_our_kernels(static):
    def fn(x, w, calls):
        first, label, signs, index, last = Several.apply(x, "label", w, x.detach())
        assert label == "label" and not signs.requires_grad
        h = x * 2
        assert ClampInPlace.apply(h, calls) is h
        unused = Several.apply(x, "label", w, x.detach())[0]
        return (
            *(straight_through(x * 3).relu_(), Reversed.apply(x, 0.5), exp(x), cube(x), h),
            *(first, signs, index, last, unused, Recomputed.apply(x, w=w), Taped.apply(x)),
            straight_through(x.detach()),
        )

    assert_like_eager(fn, leaf(4, 3), leaf(3), torch.tensor(0), static=static)


@pytest.mark.parametrize("aliased", [True, False])
def test_apply_may_be_bound_before_the_trace(aliased):
    class Scaled(Function):
        @staticmethod
        def forward(x, scale=3.0):
            return x * scale

        @staticmethod
        def setup_context(ctx, inputs, output):
            _, ctx.scale = inputs

        @staticmethod
        def backward(ctx, g):
            return g * (ctx.scale + 1), None

    class Same(Function):
        forward = staticmethod(lambda ctx, x, w: (x, w))
        backward = staticmethod(lambda ctx, a, b: (2 * a, 3 * b))

    w, buffer = leaf(3), torch.ones(3)
    kinds = Scaled, Same, Several, ClampInPlace, CheckpointFunction
    early = [it.apply for it in kinds]

    def fn(x, calls):
        scaled, same, several, clamp, checkpoint = early if aliased else [it.apply for it in kinds]
        h, frozen = x * 2, x.detach() * 2
        assert clamp(h, calls) is h and clamp(frozen, calls) is frozen
        assert clamp(buffer, calls) is buffer
        first, label, signs, index, _ = several(x, "label", x[0], frozen)
        assert label == "label" and not signs.requires_grad
        with torch.no_grad():
            untracked = scaled(x)
        given = (*same(x, w), *same(frozen, w.detach()), checkpoint(lambda t: t, True, h))
        return scaled(x), scaled(x, scale=5.0), untracked, h, frozen, first, signs, index, *given

    assert_like_eager(fn, leaf(4, 3), torch.tensor(0))
    assert w.is_leaf


def test_derivatives_nest_through_saved_inputs_and_outputs():
    def fn(x):
        (first,) = grad((exp(x) * cube(x) + straight_through(x) ** 2).sum(), x, create_graph=True)
        return first, *grad(first.sum(), x, create_graph=True)

    assert_like_eager(fn, leaf(5))


def test_a_derivative_that_does_not_exist_is_an_error_only_where_it_is_needed():
    once = function(lambda ctx, x: x.sin(), once_differentiable(lambda ctx, g: g * 5))
    none = function(lambda ctx, x: x.sin())
    assert_like_eager(lambda x: once(x) + none(x).detach() + grad(once(x).sum(), x)[0], leaf(3))
    with pytest.raises(GraphError, match="once_differentiable"):
        run_lowered(lambda x: grad(once(x).square().sum(), x, create_graph=True), (leaf(3),))
    with pytest.raises(GraphError, match="defines no backward"):
        run_lowered(none, (leaf(3),))


class InNumPy(Function):
    @staticmethod
    def forward(ctx, x, scale, totals):
        totals[0] += 1
        ctx.slope = np.cos(x.detach().numpy()) * scale
        return torch.from_numpy(np.sin(x.detach().numpy())), None, x.sum(0)

    @staticmethod
    def backward(ctx, g, _, sums):
        return torch.from_numpy(g.numpy() * ctx.slope) + sums, None, None


@pytest.mark.parametrize("static", [True, False])
def test_a_function_that_cannot_be_traced_runs_in_pytorch(static):
    normalised = function(lambda ctx, x: x * 2, lambda ctx, g: g / g.norm().item())

    def fn(x, total):
        return InNumPy.apply(x, x.shape[0], [total]), normalised(x)

    lowering = assert_like_eager(fn, leaf(4, 3), torch.ones(2), fallback="warn", static=static)
    assert [str(call.op) for call, _ in lowering.fallbacks] == ["InNumPy", "Custom"]
    with pytest.raises(GraphError, match=r"InNumPy, at .*test_functions.py.*Tensor.numpy"):
        run_lowered(fn, (leaf(4, 3), torch.ones(2)))


def test_a_function_writes_its_buffers_once_a_step_in_forward_and_in_backward():
    forwards, peak = torch.zeros(()), torch.zeros(())

    def forward(ctx, x, peak):
        ctx.peak = peak
        return x + forwards.add_(1)

    tracked = function(forward, lambda ctx, g: (g * ctx.peak.copy_(g.abs().max()), None))
    result, (found,), *_ = run_lowered(
        lambda x: tracked(x, peak), (torch.zeros(1, requires_grad=True),), fallback="warn"
    )
    assert forwards == result == 1 and found == peak * peak > 0


def test_an_error_of_the_functions_own_stays_as_it_is():
    with pytest.raises(ZeroDivisionError):
        run_lowered(function(lambda ctx, x: x * (1 // 0)), (leaf(2),), fallback="warn")


def test_what_can_be_neither_traced_nor_run_is_refused():
    picky = function(lambda ctx, x: torch.from_numpy(np.linalg.cholesky(-x.numpy())))
    with pytest.raises(GraphError, match=r"test_functions.py.*made-up values.*custom_op"):
        run_lowered(picky, (-torch.eye(2),), fallback="warn")

    layer = torch.nn.Linear(2, 2)

    @torch.enable_grad()
    def backward(ctx, g):
        layer(x := ctx.saved_tensors[0].detach().requires_grad_()).backward(g)
        return x.grad

    reversible = function(lambda ctx, x: keep(ctx, layer(x), x), backward)
    with pytest.raises(GraphError, match="would lose what that adds to a parameter"):
        run_lowered(reversible, (leaf(2),), fallback="warn")
    assert layer.weight.grad is None
