"""`torch.autograd.grad`, its relatives and higher-order ops, inside the traced function."""

import pytest
import torch
from support.lowered import assert_like_eager, leaf, run_lowered
from torch import func, nn
from torch.autograd import forward_ad, functional, grad
from torch.utils.checkpoint import checkpoint

from graph import GraphError


def net(x, w):
    return (x @ w).tanh().square().sum(-1)


@pytest.mark.parametrize("static", [True, False])
def test_derivatives_up_to_the_third_train(static):
    def fn(x, w):
        x = x.detach().requires_grad_()
        found = [net(x, w)]
        for _ in range(3):
            u = found[-1]
            found.append(grad(u, x, torch.ones_like(u), create_graph=True)[0][:, 0])
        return found

    assert_like_eager(fn, leaf(4, 2), leaf(2, 3), static=static, atol=1e-4)


def test_the_options_of_grad():
    def fn(x, w, unused):
        same = x.clone()  # its gradient is not that of x
        outputs = net(same, w) * x[:, 0], (x * w[:, 0]).sum()
        seeds = x[:, 1], None
        found = grad(outputs, (same, w, x, unused), seeds, create_graph=True, allow_unused=True)
        assert found[-1] is None
        plain = grad(outputs[1], (x, unused), retain_graph=True, materialize_grads=True)
        assert not plain[0].requires_grad
        rows = grad(outputs[0], x, torch.eye(4), is_grads_batched=True, create_graph=True)
        return found, plain[0] * x, plain[1], rows

    assert_like_eager(fn, leaf(4, 2), leaf(2, 3), leaf(5))
    with pytest.raises(RuntimeError, match="allow_unused"):
        run_lowered(lambda x, y: grad((x * y.detach()).sum(), y), (leaf(2), leaf(2)))


def test_an_inner_step_of_meta_learning():
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh())

    def fn(x, weights):
        def loss(weights):
            return func.functional_call(model, weights, (x,)).square().mean()

        grads = grad(loss(weights), [*weights.values()], create_graph=True)
        return loss({name: w - 0.5 * g for (name, w), g in zip(weights.items(), grads)})

    assert_like_eager(fn, leaf(4, 2), {"0.weight": leaf(3, 2), "0.bias": leaf(3)})


TRANSFORMS = {
    "jacobian": lambda f, x: functional.jacobian(f, x, create_graph=True),
    "vectorized": lambda f, x: functional.jacobian(f, x, create_graph=True, vectorize=True),
    "hessian": lambda f, x: functional.hessian(f, x[0], create_graph=True),
    "functional.jvp": lambda f, x: functional.jvp(f, x, x.cos(), create_graph=True),
    "vmap": lambda f, x: func.vmap(f)(x),
    "grad": lambda f, x: func.vmap(func.grad(f))(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "func.hessian": lambda f, x: func.hessian(f)(x[0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    assert_like_eager(lambda x, w: TRANSFORMS[name](lambda x: net(x, w), x), leaf(3, 2), leaf(2, 3))


def test_derivatives_nest_through_an_op_that_runs_in_pytorch():
    def fn(x):
        (first,) = grad(torch.linalg.matrix_exp(x).square().sum(), x, create_graph=True)
        return first, grad(first.sin().sum(), x, create_graph=True)

    x = (leaf(2, 2) / 4).double().detach().requires_grad_()
    assert assert_like_eager(fn, x, fallback="warn").fallbacks


def dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x).sin()).tangent


def packed(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):
        return x.sin()


def looped(x):
    return torch.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,))


_weight = leaf(2)
_optimizer = torch.optim.SGD([_weight], lr=0.1)


@pytest.mark.parametrize(
    ("fn", "way_out"),
    [
        (lambda x: x.sum().backward(), "return the loss"),
        (lambda x: x.grad, "use a hook"),
        (lambda x: _optimizer.step(), "pass the optimizer"),
        (lambda x: _optimizer.zero_grad(), "pass the optimizer"),
        (lambda x: nn.utils.clip_grad_norm_([_weight], 1.0), "max_grad_norm"),
        (lambda x: _weight.register_hook(print), "outside the function"),
        (lambda x: x.sin().grad_fn.register_hook(print), "register_full_backward_hook"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False, context_fn=tuple), "context_fn"),
        (lambda x: torch.autograd.graph.register_multi_grad_hook([x], print, mode="any"), "each"),
        (dual, "torch.func.jvp"),
        (packed, "memory_budget"),
        (looped, "while_loop"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_at_the_users_line(fn, way_out):
    with pytest.raises(GraphError, match=rf"test_gradients.py:\d+.*{way_out}"):
        run_lowered(fn, (leaf(2),))


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_the_branch_of_cond_that_is_not_taken_leaves_no_nan(sign):
    def fn(x, w):
        branches = lambda x: (x * w).sqrt(), lambda x: (-x).log() * w
        if torch.compiler.is_compiling():
            return torch.cond(x.sum() > 0, *branches, (x,))
        return branches[sign < 0](x)

    assert_like_eager(fn, *[torch.full((2,), it, requires_grad=True) for it in (2 * sign, 3.0)])
