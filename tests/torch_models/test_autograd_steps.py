"""Models that use autograd's extensions train as in eager PyTorch, through both entrances."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.follow_eager import (
    assert_follows_eager,
    plain_step,
    through_compile_step,
    through_the_backend,
)
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from graph import GraphError
from graph.torch import FallbackWarning, compile_step


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ignored, scale):
        ctx.save_for_backward(x)
        ctx.scale, ctx.rows = scale, x.shape[0]
        return (x * 4).round() / 4 + ignored

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0].abs() < 1) * ctx.scale * ctx.rows, None, None


quantise = Quantise.apply


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 1)
        self.ignored = nn.Parameter(torch.ones(6))

    def forward(self, x, scale=1.0):
        h = quantise(self.first(x), self.ignored, scale)
        return self.last(checkpoint(torch.tanh, h, use_reentrant=False))


def batches(rows, length):
    return {"x": torch.randn(rows, length, 4), "scale": 1 / length}


def test_a_function_follows_eager_over_new_sizes_and_floats_with_one_trace():
    def make():
        return Model(), lambda model, **batch: model(**batch).square().mean(), batches

    step = assert_follows_eager(make, through_compile_step, ((4, 8), (3, 5), (3, 6)))
    assert step.traces == 1


def test_a_function_follows_eager_through_the_backend():
    def make():
        model = Model()
        model.ignored.requires_grad_(False)
        return model, lambda model, **batch: model(**batch).square().mean(), batches

    assert_follows_eager(make, through_the_backend, ((4, 8), (3, 5)))


def test_a_gradient_penalty_follows_eager():
    def loss(model, x, scale):
        x = (x * scale).requires_grad_()
        (slope,) = grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=-1) - 1).square().mean() + model(x.detach()).mean()

    def make():
        layers = nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 1)
        return nn.Sequential(*layers), loss, batches

    assert assert_follows_eager(make, through_compile_step, ((4, 8), (3, 5))).traces == 1


def test_hooks_run_at_every_step_and_may_come_and_go():
    def train(entrance):
        torch.manual_seed(0)
        model, seen = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)), []

        def loss(x, scale=0.5):
            h = model[:2](x)
            h.register_hook(lambda g: seen.append(g.norm().item()) or g * h.detach() * scale)
            return model[2](h).square().mean()

        step = entrance(loss, torch.optim.SGD(model.parameters(), lr=0.1))
        for rows in 3, 3, 5:
            step(x=torch.randn(rows, 4), scale=torch.rand(()).item())
        handles = [
            model[0].weight.register_hook(lambda g: seen.append(g) or g.sign()),
            model[2].register_full_backward_hook(lambda m, into, out: seen.append(into + out)),
        ]
        for _ in range(2):
            step(x=torch.randn(3, 4))
            step(x=torch.randn(2, 4))
            for handle in handles:
                handle.remove()
        return seen, model.state_dict()

    torch.testing.assert_close(train(through_compile_step), train(plain_step))


def test_an_error_in_a_hook_is_the_users_own_and_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(5, 4)
    divisor = 1
    model[0].weight.register_hook(lambda g: g * (1 // divisor))
    step = compile_step(lambda x: model(x).sin().sum(), optimizer)
    step(x)
    before, divisor = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"])), 0
    with pytest.raises(ZeroDivisionError):
        step(x)
    after = model.state_dict(), optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_retained_gradient_is_on_the_tensor_that_the_step_gives():
    model = nn.Linear(4, 3)

    def loss(x):
        model.hidden = h = model(x)
        h.retain_grad()
        h.register_hook(lambda g: 2 * g)
        return h.square().sum()

    step = compile_step(loss, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in range(3):
        step(torch.randn(2, 4))
        torch.testing.assert_close(model.hidden.grad, 4 * model.hidden)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_has_the_same_bits_in_less_memory(reentrant):
    def train(wrap):
        torch.manual_seed(0)
        first, layers = nn.Linear(16, 16), [nn.Linear(16, 16) for _ in range(4)]

        def block(layer, h):
            for _ in range(4):
                h = F.dropout(layer(h).tanh() * torch.linspace(1, 2, 16), 0.1)
            return h

        def loss(x):
            h = first(x)
            for layer in layers:
                h = wrap(block, layer, h)
            return h.square().mean()

        parameters = [*nn.ModuleList([first, *layers]).parameters()]
        step = compile_step(loss, torch.optim.SGD(parameters, lr=0.1))
        return [step(torch.ones(256, 16)) for _ in range(2)] + parameters, step.plan.peak_bytes

    plain, peak = train(lambda fn, *args: fn(*args))
    again, lower = train(lambda *args: checkpoint(*args, use_reentrant=reentrant))
    torch.testing.assert_close(again, plain, rtol=0, atol=0)
    assert lower < 0.6 * peak


@torch.library.custom_op("steps_test::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x * (noise := torch.rand_like(x)), noise


jitter.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
jitter.register_autograd(
    lambda ctx, g, _: g * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


def test_a_random_op_in_pytorch_draws_anew_each_step_but_not_when_it_runs_again():
    weight = nn.Parameter(torch.ones(8))

    def loss():
        y, noise = checkpoint(jitter, weight, use_reentrant=False)
        return y.sum(), noise, grad(y.sum(), weight, retain_graph=True)[0]

    step, draws = compile_step(loss, torch.optim.SGD([weight], lr=1.0)), []
    with pytest.warns(FallbackWarning, match="jitter"):
        for _ in range(3):
            _, noise, slope = step()
            assert torch.equal(noise, slope)
            draws.append(noise)
    assert not torch.equal(draws[1], draws[2])
    torch.testing.assert_close(weight.detach(), 1 - sum(draws))


def test_calls_of_an_op_in_pytorch_may_wait_for_their_backward_together():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: jitter(x.exp()), backend="pinarena")
    xs = [torch.randn(4, requires_grad=True) for _ in range(3)]
    with pytest.warns(FallbackWarning, match="jitter"):
        results = [compiled(x * 1) for x in xs]
    for x, (y, noise) in zip(xs, results):
        for _ in range(2):
            y.sum().backward(retain_graph=True)
        torch.testing.assert_close(x.grad, 2 * x.exp() * noise)


def test_a_backward_that_keeps_a_tensor_on_its_module_is_refused():
    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            model.norm = g.norm()
            return g

    model = nn.Linear(2, 1)
    step = compile_step(lambda x: Spy.apply(model(x)), torch.optim.SGD(model.parameters()))
    with pytest.raises(GraphError, match=r"backward of Spy keeps a tensor.*register_hook"):
        step(torch.ones(2))
