"""Embeddings whose steps touch only the rows that were looked up."""

import copy

import pytest
import torch
from support.backend import compiled
from support.tables import PADDING, ROWS, WIDTH, is_sparse, lookups
from torch import nn, optim

from graph import GraphError
from graph.torch import compile_step


class Model(nn.Module):
    def __init__(self, kind=nn.Embedding, sparse=True):
        super().__init__()
        torch.manual_seed(0)
        self.table = kind(ROWS, WIDTH, padding_idx=PADDING, sparse=sparse, dtype=torch.float64)
        self.head = nn.Linear(WIDTH, 1, dtype=torch.float64)

    def forward(self, ids):
        return self.head(self.table(ids)).sin().sum()


def ids_of(call):
    return torch.tensor(lookups(call)["a"])


def eager_step(model, optimizers, ids, limit=None):
    model.zero_grad()
    model(ids).backward()
    if limit is not None:  # clip_grad_norm_ takes no sparse gradient
        grads = [p.grad for p in model.parameters()]
        norm = torch.cat([it.to_dense().flatten() for it in grads]).norm()
        for it in grads:
            it *= min(1, limit / (norm.item() + 1e-6))
    for it in optimizers:
        it.step()


def assert_alike(model, optimizers, twin, others):
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-10, atol=1e-12)
    states = [[it.state_dict()["state"] for it in own] for own in (optimizers, others)]
    torch.testing.assert_close(*states, rtol=1e-10, atol=1e-12)


def pair(model):
    return [optim.SparseAdam(model.table.parameters(), 0.1), optim.Adam(model.head.parameters())]


def plain(model):
    return [optim.SGD(model.parameters(), 0.1)]


@pytest.mark.parametrize(
    ("kind", "sparse", "make", "limit"),
    [
        (nn.Embedding, False, plain, None),
        (nn.EmbeddingBag, True, plain, None),
        (nn.Embedding, True, pair, 0.5),
        (nn.EmbeddingBag, True, pair, None),
    ],
)
def test_they_run_inside_the_replay_and_follow_eager(kind, sparse, make, limit):
    model, twin = Model(kind, sparse), Model(kind, sparse)
    optimizers, others = make(model), make(twin)
    step = compile_step(model, optimizers, max_grad_norm=limit)
    for call in range(4):
        step(ids_of(call))
        eager_step(twin, others, ids_of(call), limit)
    assert_alike(model, optimizers, twin, others)
    assert is_sparse(step) and model.table.weight.grad is None


def test_a_bfloat16_bag_is_not_widened_whole():
    model, twin = Model(nn.EmbeddingBag).bfloat16(), Model(nn.EmbeddingBag).bfloat16()
    optimizers, others = pair(model), pair(twin)
    step, dense = compile_step(model, optimizers), compile_step(twin, others, weight=lambda _: 1)
    for call in range(2):
        assert step(ids_of(call)) == dense(ids_of(call))
    assert_alike(model, optimizers, twin, others)
    assert is_sparse(step) and not is_sparse(dense)


def test_the_state_of_sparse_adam_stays_pytorchs():
    model, twin = Model(), Model()
    optimizers, others = pair(model)[:1], pair(twin)[:1]
    step = compile_step(model, optimizers[0])
    for call in range(8):
        if call == 1:
            saved = copy.deepcopy(optimizers[0].state_dict())
        for it in (optimizers[0], others[0]) if call in (4, 6) else ():
            if call == 4:
                it.load_state_dict(copy.deepcopy(saved))
            else:
                next(iter(it.state.values()))["step"] = 50
        eager_step(model, optimizers, ids_of(call)) if call == 2 else step(ids_of(call))
        eager_step(twin, others, ids_of(call))
        assert_alike(model, optimizers, twin, others)
    assert type(optimizers[0].state[model.table.weight]["step"]) is int


def test_a_sparse_adam_that_runs_its_own_step_gets_a_sparse_gradient():
    model, twin = Model(), Model()
    optimizers, others = pair(model), pair(twin)
    optimizers[0].register_step_post_hook(lambda *_: None)
    step = compile_step(model, optimizers)
    for call in range(3):
        step(ids_of(call))
        eager_step(twin, others, ids_of(call))
    assert_alike(model, optimizers, twin, others)
    assert model.table.weight.grad.is_sparse


def test_sparse_adam_refuses_a_dense_gradient():
    model = Model()
    optimizer = optim.SparseAdam(model.parameters())
    with pytest.raises(GraphError, match=r"'head\.\w+' has a dense gradient"):
        compile_step(model, optimizer)(ids_of(0))
    assert not optimizer.state


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_the_backend_cannot_give_a_sparse_gradient(kind):
    with pytest.raises(Exception, match="sparse=False"):
        compiled(kind(5, 3, sparse=True))(torch.tensor([[1, 2]]))
