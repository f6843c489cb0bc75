"""A compiled step leaves an optimizer of PyTorch's just as a plain loop would have."""

import copy
import io
import warnings
from functools import partial

import pytest
import torch
from support.twins import Twins, batch, regression, small_network
from torch import nn, optim

from graph import GraphError
from graph.torch import compile_step

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1, weight_decay=0.1, maximize=True),
    "SGD with dampening": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "Nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "Adam": partial(optim.Adam, lr=0.1, weight_decay=0.3, amsgrad=True, maximize=True),
    "decoupled": partial(optim.Adam, lr=0.1, weight_decay=0.3, decoupled_weight_decay=True),
    "AdamW": partial(optim.AdamW, lr=0.1, betas=(0.5, 0.9), fused=True),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True, weight_decay=0.1),
    "Adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.2, initial_accumulator_value=0.5),
    "NAdam": partial(optim.NAdam, lr=0.1),
}


def kernels_of(twins):
    return {row.kernel for row in twins.step.profile(*batch(), repeat=1).rows}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_follows_a_plain_loop_and_may_take_turns_with_one(name):
    twins = Twins(OPTIMIZERS[name], max_grad_norm=0.5)
    twins.run(3)
    twins.run(1, plainly=True)
    twins.run(2)
    assert twins.step.traces == 1
    assert all(p.grad is None for p in twins.model.parameters()) == (name != "NAdam")


def test_adam_and_sgd_update_in_one_launch():
    assert "adamw" in kernels_of(Twins(optim.Adam))
    assert "sgd" in kernels_of(Twins(optim.SGD))


@pytest.mark.parametrize("name", ["SGD with dampening", "AdamW", "Adagrad"])
def test_state_is_saved_and_loaded_at_any_step(name):
    twins, file = Twins(OPTIMIZERS[name]), io.BytesIO()
    empty = copy.deepcopy(twins.optimizer.state_dict())
    twins.run(2)
    torch.save([twins.model.state_dict(), twins.optimizer.state_dict()], file)
    twins.run(2)
    for model, optimizer in twins:
        file.seek(0)
        weights, state = torch.load(file)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    twins.run(2)
    for _, optimizer in twins:
        optimizer.load_state_dict(copy.deepcopy(empty))
    twins.run(2)
    assert twins.step.traces == 1


@pytest.mark.parametrize("kind", [optim.AdamW, partial(optim.SGD, momentum=0.9)])
@pytest.mark.parametrize("lr", [float, torch.tensor])
def test_a_scheduler_changes_the_rate_and_the_momentum_with_no_new_plan(kind, lr):
    twins = Twins(lambda params: kind(params, lr=lr(0.1)))
    schedulers = [optim.lr_scheduler.OneCycleLR(it, 0.1, total_steps=6) for _, it in twins]
    plans = set()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(5):
            twins.run(1)
            plans.add(twins.step.plan)
            for it in schedulers:
                it.step()
    assert len(plans) == 1


def test_options_that_add_state_or_change_the_kernel_are_noticed():
    twins = Twins(partial(optim.SGD, lr=0.1))
    changes = [("momentum", 0.9), ("dampening", 0.5), ("momentum", 0), ("momentum", 0.5)]
    for key, value in [("lr", 0.2), *changes, ("maximize", True), ("weight_decay", 1)]:
        for _, optimizer in twins:
            optimizer.param_groups[0][key] = value
        twins.run(2)
    twins.optimizer.param_groups[0]["lr"] = "fast"
    with pytest.raises(GraphError, match="lr is 'fast'"):
        twins.step(*batch())


def test_a_group_may_be_added_but_not_while_gradients_wait():
    twins = Twins(lambda params: optim.AdamW([*params][2:], lr=0.1), accumulate=2)
    twins.run(3)
    for model, optimizer in twins:
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.3})
        model[0].zero_grad()
    with pytest.raises(GraphError, match="flush"):
        twins.step(*batch())
    twins.flush()
    twins.run(4)
    assert twins.step.traces == 1


def test_state_appears_only_after_an_update_and_only_where_there_was_a_gradient():
    def make():
        return nn.ModuleList([nn.Embedding(3, 2), nn.Linear(2, 2)])

    twins = Twins(optim.AdamW, make, lambda model, ids: model[0](ids).square().sum())
    twins.step.profile(torch.tensor([0, 1]), repeat=1)
    with pytest.raises(IndexError, match="out of range"):
        twins.step(torch.tensor([0, 3]))
    twins.compare()
    assert not twins.optimizer.state
    twins.call(torch.tensor([0, 1]))
    assert len(twins.optimizer.state) == 1


@pytest.mark.parametrize("name", ["SGD with dampening", "AdamW"])
def test_state_may_be_cleared_after_any_update(name):
    twins = Twins(OPTIMIZERS[name])
    for calls in (1, 1, 2, 1):
        twins.run(calls)
        for _, optimizer in twins:
            optimizer.state.clear()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_updated_twice():
    Twins(lambda params: optim.Adam([*params] * 2, lr=0.1)).run(2)


def test_empty_groups_and_empty_parameters_change_nothing():
    def make():
        network = small_network()
        network.nothing = nn.Parameter(torch.zeros(0, 3))
        return network

    def loss(model, x, y):
        return regression(model, x, y) + (x @ model.nothing.T).sum()

    def adam(params):
        return optim.Adam([{"params": []}, {"params": params}], lr=torch.tensor([0.1]))

    Twins(adam, make, loss, max_grad_norm=0.5).run(2)


def test_a_gradient_that_is_handed_over_has_the_parameters_grad_dtype():
    layer, x = nn.Linear(3, 1, bias=False), torch.tensor([1.0, 2.0, 3.0])
    layer.weight.grad_dtype = torch.float64
    compile_step(layer, KeepsGradients(layer.parameters()))(x)
    torch.testing.assert_close(layer.weight.grad, x.double()[None])


def test_a_stale_gradient_is_cleared_and_a_parameter_has_a_new_version():
    twins = Twins(optim.Adam)
    twins.run(2)
    regression(twins.model, *batch()).backward()
    waiting = regression(twins.model, *batch())
    twins.run(1)
    assert all(p.grad is None for p in twins.model.parameters())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        waiting.backward()


class Halving(optim.AdamW):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data.add_(p.grad, alpha=-0.5)


class KeepsGradients(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.data -= 0.1 * self.state[p].get("last", p.grad)
            self.state[p]["last"] = p.grad


def with_own_step(params):
    optimizer = optim.SGD(params, lr=0.1)
    inner = optimizer.step
    optimizer.step = lambda: (inner(), inner())
    return optimizer


@pytest.mark.parametrize("kind", [Halving, KeepsGradients, with_own_step])
def test_any_other_step_gets_the_clipped_mean_gradient(kind):
    twins = Twins(kind, accumulate=2, max_grad_norm=0.3)
    twins.run(5)
    twins.flush()
    grads = [[p.grad for p in model.parameters()] for model, _ in twins]
    torch.testing.assert_close(*grads)


def test_a_step_hook_runs_for_as_long_as_it_is_registered():
    twins, seen = Twins(optim.Adam), []
    twins.run(2)
    handle = twins.optimizer.register_step_pre_hook(
        lambda *_: seen.append(twins.model[0].bias.grad)
    )
    twins.run(2)
    handle.remove()
    twins.run(2)
    assert [grad.shape for grad in seen] == [(4,)] * 2


def test_several_optimizers_share_one_backward():
    class Both(list):
        def __init__(self, params):
            weights, biases = [[p for p in params if p.ndim == n] for n in (2, 1)]
            super().__init__([optim.RMSprop(weights), optim.SGD(biases, lr=0.1)])

    Twins(lambda params: Both([*params]), max_grad_norm=0.3).run(3)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lbfgs_gets_a_closure(accumulate):
    kind = partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    twins = Twins(kind, dtype=torch.float64, accumulate=accumulate)
    model, optimizer = twins.reference
    batches = [[t.double() for t in batch(seed)] for seed in range(accumulate)]

    def closure():
        optimizer.zero_grad()
        loss = sum(regression(model, *it) for it in batches) / accumulate
        loss.backward()
        return loss

    for _ in range(2):
        losses = [twins.step(*it) for it in batches]
        torch.testing.assert_close(losses[0], regression(model, *batches[0]))
        optimizer.step(closure)
        torch.testing.assert_close(twins.model.state_dict(), model.state_dict())


def test_a_hook_on_the_accumulated_gradient_runs_before_clipping():
    def tenfold(p):
        p.grad *= 10

    twins = Twins(partial(optim.SGD, lr=0.1), max_grad_norm=0.5)
    twins.run(2)
    handles = [model[0].bias.register_post_accumulate_grad_hook(tenfold) for model, _ in twins]
    twins.run(2)
    step = compile_step(partial(regression, twins.model), twins.optimizer, accumulate=2)
    with pytest.raises(GraphError, match=r"'0.bias' has a hook.*accumulate=1"):
        step(*batch())
    for it in handles:
        it.remove()
    twins.run(2)


def test_a_deep_model_is_updated_during_backward():
    torch.manual_seed(0)
    model = nn.Sequential(*[it for _ in range(12) for it in (nn.Linear(256, 256), nn.Tanh())])
    twin, x = copy.deepcopy(model), torch.randn(4, 256)
    step = compile_step(lambda x: model(x).square().sum(), optim.SGD(model.parameters(), 0.1))
    step(x)
    twin(x).square().sum().backward()
    optim.SGD(twin.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert step.plan.lower_bound < 0.5 * sum(p.nbytes for p in model.parameters())
