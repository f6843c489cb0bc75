"""Trains a model through either entrance beside a copy in eager PyTorch, and compares the two."""

import copy
from functools import partial

import torch

import graph.torch

SHAPES = (4, 8), (4, 8), (3, 11), (5, 6), (1, 5)


def adamw(model):
    # With the usual eps, Adam turns the rounding noise of a gradient that is zero, such as that of
    # a key's bias, into whole steps.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)


def plain_step(loss_of, optimizer):
    def step(**batch):
        optimizer.zero_grad()
        loss = loss_of(**batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def through_compile_step(loss_of, optimizer):
    return graph.torch.compile_step(loss_of, optimizer, fallback="error")


def through_the_backend(loss_of, optimizer):
    torch.compiler.reset()
    compiled = torch.compile(loss_of, backend="pinarena", options={"fallback": "error"})
    return plain_step(compiled, optimizer)


def assert_follows_eager(make, entrance, shapes=SHAPES):
    """Returns the step."""
    torch.manual_seed(0)
    model, loss, batches = make()
    twin = copy.deepcopy(model.train())
    optimizer, twins_optimizer = adamw(model), adamw(twin)
    step = entrance(partial(loss, model), optimizer)
    eager = plain_step(partial(loss, twin), twins_optimizer)
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)
    for shape in shapes:
        batch = batches(*shape)
        close(step(**batch), eager(**batch))
    close(model.state_dict(), twin.state_dict())
    assert optimizer.state
    close(optimizer.state_dict()["state"], twins_optimizer.state_dict()["state"])
    return step
