"""Training loops on a PyTorch model, in which shapes, modes and saves keep changing."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from arena import Arena
from graph import GraphError
from graph.compile.function import FunctionPlan
from graph.compile.step.planner import Planner
from graph.torch import compile_step
from soak.leaks import SHAPES, soak

CLASSES, WIDTH = 7, 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop = nn.Embedding(CLASSES, WIDTH), nn.Dropout(0.1)
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, ids, targets):
        h = checkpoint(lambda ids: self.table(ids).tanh(), ids, use_reentrant=False)
        return nn.functional.cross_entropy(self.head(self.norm(self.drop(h))), targets)


class Loop:
    def __init__(self, folder):
        torch.manual_seed(0)
        self.model, self.path, self.mode = Model(), folder / "run.pt", 0
        self.batches = [torch.randint(CLASSES, (2, 8 + shape)) for shape in range(SHAPES + 1)]

    def step(self, count, shape, mode):
        if mode != self.mode:
            self.mode = mode
            self.model.train(mode != 1)
            self.model.norm.train(mode not in (1, 2))
            self.model.table.requires_grad_(mode != 3)
        self.opt.param_groups[0]["lr"] = 1e-3 / (1 + count * 1e-5)
        x, y = self.batches[shape]
        if count % 100 == 0:
            with pytest.raises(GraphError, match=str(CLASSES)):
                self.train(count, x.clone(), y + CLASSES)
        if count % 1000 == 500:
            torch.save([self.model.state_dict(), self.opt.state_dict()], self.path)
            for owner, state in zip((self.model, self.opt), torch.load(self.path)):
                owner.load_state_dict(state)
        assert self.train(count, x.clone(), y.clone()).isfinite()


class WholeStep(Loop):
    def __init__(self, folder):
        super().__init__(folder)
        self.opt = torch.optim.AdamW(self.model.parameters())
        self.main = compile_step(self.model, self.opt, max_grad_norm=1.0, fallback="error")
        self.arena = self.main._memory.engine.arena

    def train(self, count, x, y):
        if count % 5000 == 1:
            self.main.retrace()
        if count % 250 == 1:
            self.main.load_state_dict(self.main.state_dict())
        return self.main(x, y)


class Backend(Loop):
    def __init__(self, folder):
        super().__init__(folder)
        self.opt, self.arena = torch.optim.SGD(self.model.parameters(), momentum=0.9), Arena()
        options = {"arena": self.arena, "fallback": "error"}
        self.main = torch.compile(
            self.model, backend="pinarena", options=options, dynamic=True, fullgraph=True
        )

    def step(self, count, shape, mode):
        # Each mode is a graph of Dynamo's with a cache of its own, which one mode must overflow.
        super().step(count, shape, 0 if shape else mode)

    def train(self, count, x, y):
        self.opt.zero_grad()
        if count % 20 == 0:
            self.main(x, y)  # its saves are dropped with no backward
        loss = self.main(x, y)
        if count % 10 == 0:
            self.arena.reset()
            loss.backward(retain_graph=True)
        loss.backward()
        self.opt.step()
        return loss


def whole_step():
    soak("compile_step", WholeStep, (Planner, "plan"))


def backend():
    soak("the backend of torch.compile", Backend, (FunctionPlan, "__init__"), steps=20_000)
