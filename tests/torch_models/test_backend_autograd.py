"""A compiled graph is a node of PyTorch's autograd, whose saves are pins in an arena."""

import copy
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.backend import compiled, normal
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import graph
from arena import Arena, ArenaExhausted
from graph import GraphError


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        self.actor, self.critic = nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x)
        return self.actor(hidden).exp(), self.critic(hidden)


@pytest.fixture(scope="module")
def arena():
    torch._dynamo.reset()
    return Arena(poison=True)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return TwoHeads().double()


@pytest.fixture
def ours(model, arena):
    """Dynamo reuses its graph, and so our plans, for each new model."""
    gc.disable()  # pins must go by reference counts alone
    yield compiled(model, arena, dynamic=False)
    gc.enable()
    arena.assert_unpinned()


def gradients(model, results, x, **options):
    loss = sum(it.square().sum() for it in results)
    return torch.autograd.grad(loss, [x, *model.parameters()], allow_unused=True, **options)


def test_saves_are_pins_named_by_module_path_until_backward(ours, arena):
    results = ours(normal(5, 4))
    with pytest.raises(AssertionError, match=r"body\.1\.tanh"):
        arena.assert_unpinned()
    assert "body.1.tanh" in str(arena.report())
    results[0].sum().backward()
    assert arena.stats().live_bytes == 0


def test_dropping_the_outputs_unpins(ours, arena):
    first, second = ours(normal(5, 4))
    del first
    assert arena.stats().pinned_bytes
    del second
    assert arena.stats().live_bytes == 0


def test_forwards_wait_across_a_reset_and_finish_in_any_order_and_thread(model, ours, arena):
    batches = [normal(5, 4) for _ in range(6)]
    with ThreadPoolExecutor(3) as pool:
        waiting = [(ours(x), x) for x in batches[:3]] + [
            *zip(pool.map(ours, batches[3:]), batches[3:])
        ]
        arena.reset()
        found = [*pool.map(lambda call: gradients(model, *call), waiting[::-1])]
    assert_close(found, [gradients(model, model(x), x) for x in batches[::-1]])


def test_a_retained_graph_serves_each_head_and_the_other_gets_none(model, ours, arena):
    x = normal(5, 4)
    results, expected = ours(x), model(x)
    for head in (0, 1):
        found = gradients(model, [results[head]], x, retain_graph=True)
        assert_close(found, gradients(model, [expected[head]], x, retain_graph=True))
        assert sum(it is None for it in found) == 2 and arena.stats().pinned_bytes
    gradients(model, results, x)
    arena.assert_unpinned()
    with pytest.raises(RuntimeError, match="second time"):
        gradients(model, results, x)


def test_outputs_belong_to_the_caller(model, ours):
    x = normal(5, 4)
    found, expected = ours(x), model(x)
    ours(normal(5, 4))
    assert_close(gradients(model, [found[0].mul_(2)], x), gradients(model, [expected[0] * 2], x))


def test_an_input_that_changes_before_backward_is_an_error(model, ours, arena):
    results = ours(normal(5, 4))
    with torch.no_grad():
        model.actor.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results[0].sum().backward()
    arena.assert_unpinned()


def test_create_graph_is_refused_and_a_plain_backward_still_works(model, ours):
    x = normal(5, 4)
    results = ours(x)
    with pytest.raises(GraphError, match=r"create_graph=True.*compile_step"):
        gradients(model, results, x, create_graph=True)
    assert_close(gradients(model, results, x), gradients(model, model(x), x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_saved(model, ours, arena, mode):
    x = normal(5, 4)
    with mode():
        results = ours(x)
        assert arena.stats().live_bytes == 0 and not results[0].requires_grad
        assert_close(results, model(x))


def test_parameters_whose_memory_is_replaced_or_that_are_frozen(model, ours):
    x = normal(5, 4)
    for _ in range(3):
        ours(x)
    model.actor.weight.data = normal(8, 3, grad=False).T
    assert_close(gradients(model, ours(x), x), gradients(model, model(x), x))
    model.critic.requires_grad_(False)
    sum(it.sum() for it in ours(x)).backward()
    assert model.critic.weight.grad is None and model.actor.weight.grad is not None


def test_saved_tensor_hooks_and_a_checkpoint_around_it(model, ours):
    x = normal(5, 4)
    expected = gradients(model, model(x), x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.T.contiguous(), lambda t: t.T):
        results = ours(x)
    assert_close(gradients(model, results, x), expected)
    assert_close(gradients(model, checkpoint(ours, x, use_reentrant=False), x), expected)


def test_cotangents_of_any_kind(model, ours):
    x, dense = normal(5, 4), normal(5, 3, grad=False)
    found, expected = ours(x)[0], model(x)[0]
    negated = torch.complex(dense, dense).conj().imag
    strided = dense[:1].expand(5, 3), dense.T.contiguous().T
    zeros = torch._efficientzerotensor(5, 3, dtype=dense.dtype)
    for given in *strided, dense.to_sparse(), negated, zeros:
        assert_close(
            torch.autograd.grad(found, x, given, retain_graph=True),
            torch.autograd.grad(expected, x, given.to_dense().clone(), retain_graph=True),
        )
    with pytest.raises(GraphError, match="batched gradients"):
        torch.autograd.grad(found, x, dense.expand(2, 5, 3), is_grads_batched=True)


def test_a_training_loop_that_is_itself_compiled(model, arena):
    def train(model, optimizer, x):
        optimizer.zero_grad()
        sum(it.square().mean() for it in model(x)).backward()
        optimizer.step()

    twin = copy.deepcopy(model)
    for function, it in (train, model), (compiled(train, arena), twin):
        optimizer = torch.optim.SGD(it.parameters(), 0.1, momentum=0.9)
        for step in range(2):
            function(it, optimizer, torch.full((5, 4), step + 0.5, dtype=torch.float64))
    assert_close(twin.state_dict(), model.state_dict())


def test_random_ops_follow_pytorchs_seed(arena):
    ours, x = compiled(lambda x: nn.functional.dropout(x, 0.5), arena), normal(64)
    torch.manual_seed(1)
    first, second = ours(x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(ours(x), first) and not torch.equal(first, second)
    for y in first, second:
        assert_close(torch.autograd.grad(y.sum(), x)[0], 2.0 * (y != 0).double())


def test_failures_leave_nothing_pinned():
    arena = Arena("4KiB")
    ours, table = compiled(lambda w, ids: w.tanh()[ids].exp().sum(), arena), normal(3, 40)
    with pytest.raises(IndexError, match="out of range"):
        ours(table, torch.tensor([0, 7]))
    arena.assert_unpinned()
    waiting = []
    with pytest.raises(ArenaExhausted, match="cannot allocate"):
        while True:
            waiting.append(ours(table, torch.tensor([0, 1])))
    assert waiting
    waiting.clear()
    assert arena.stats().live_bytes == 0


def test_pytorchs_threads_give_the_same_bits_and_a_forked_child_does_not_hang(arena):
    ours, x = compiled(lambda x: (x @ x).tanh(), arena), normal(128, 128, grad=False)
    before = torch.get_num_threads(), graph.get_num_threads()
    try:
        results = []
        for theirs, own in (1, 1), (1, 3), (4, 3):
            torch.set_num_threads(theirs)
            graph.set_num_threads(own)
            results.append(ours(x).numpy())
            assert graph.provenance()["threads"] == own
        assert all((it == results[0]).all() for it in results)
        if not (child := os.fork()):
            os._exit(int((ours(x).numpy() != results[0]).any()))
        assert os.waitpid(child, 0)[1] == 0
    finally:
        torch.set_num_threads(before[0])
        graph.set_num_threads(before[1])
