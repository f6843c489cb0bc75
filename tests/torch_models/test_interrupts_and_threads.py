"""Both entrances under Ctrl-C, beside other threads, and when state changes before a backward."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from support.backend import compiled
from support.interrupts import check_every_point, interrupted_at
from torch import nn

import graph
from graph.torch import compile_step

X = torch.linspace(-1, 2, 12).reshape(4, 3).sin()


class Foreign(torch.optim.SGD):
    def step(self):
        return super().step()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.last = torch.zeros(3)

    def forward(self, x):
        y = self.norm(self.linear(x)) + self.last
        self.last = y.detach()[0]
        return y.sin().sum()


def scene(kind, accumulate, flush):
    torch.manual_seed(0)
    model = Stateful()
    optimizer = kind and kind(model.parameters(), lr=0.1, momentum=0.9)
    step = compile_step(model, optimizer, accumulate=accumulate)

    def ready():
        if flush and not step.accumulated:
            step(X)
        return step.flush if flush else partial(step, X)

    def state():
        moments = [it["momentum_buffer"] for it in optimizer.state.values()] if kind else []
        tensors = [*model.state_dict().values(), model.last, *moments]
        return [np.array(step.accumulated), *[t.numpy().copy() for t in tensors]]

    return ready, state


@pytest.mark.parametrize(
    ("kind", "accumulate", "flush", "stride"),
    [
        (None, 1, False, 1),
        (torch.optim.SGD, 2, False, 1),
        (torch.optim.SGD, 2, True, 243),
        (Foreign, 1, False, 3),
    ],
)
def test_ctrl_c_at_every_point_of_a_compiled_step(kind, accumulate, flush, stride):
    check_every_point(partial(scene, kind, accumulate, flush), stride)


def test_a_region_of_the_backend_writes_all_its_buffers_or_none():
    norm = nn.BatchNorm1d(3)
    run, moved = compiled(norm), set()
    run(X), run(X)

    def buffers():
        return [t.clone() for t in norm.buffers()]

    for point in range(10**4):
        before = buffers()
        # Dynamo's guards swallow an interrupt.
        outcome = interrupted_at(
            point, partial(run, X + point), within=os.path.dirname(graph.__file__)
        )
        moved.add(sum(not torch.equal(*pair) for pair in zip(before, buffers())))
        if outcome is None:
            break
    assert moved == {0, 3}


@pytest.mark.parametrize("kind", [torch.optim.SGD, Foreign])
def test_threads_that_share_a_model_take_turns(kind):
    u, w = [nn.Parameter(torch.zeros(50_000)) for _ in range(2)]
    start = threading.Barrier(3, timeout=60)

    def run(optimizer):
        start.wait()
        step = compile_step(lambda: (u.sum() + w.sum(), u.max() - w.min()), optimizer)
        return {step()[1].item() for _ in range(150)}

    with ThreadPoolExecutor(3) as pool:
        gaps = [*pool.map(run, [kind([u, w], lr=1.0), kind([u, w], lr=1.0), None])]
    assert gaps == [{0}] * 3
    assert set(u.tolist()) == set(w.tolist()) == {-300}


def test_the_backend_differentiates_the_statistics_that_forward_saw():
    norm, x = nn.BatchNorm1d(3), X.clone().requires_grad_()
    both = compiled(lambda x: ((x / norm.running_var).sum(), norm(x)))
    for _ in range(2):
        seen = norm.running_var.clone()
        loss, _ = both(x)
        both(x)
        torch.testing.assert_close(torch.autograd.grad(loss, x)[0], (1 / seen).expand(4, 3))

    reads = compiled(lambda x: (x / norm.running_var).sum())
    for move in (both, compile_step(norm)):
        loss = reads(x)
        move(X)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    seen, loss = norm.running_var.clone(), compiled(norm.eval())(x).sum()
    norm.train()(X)
    expected = (seen + norm.eps).rsqrt().expand(4, 3)
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)
