"""Training loops on a graph, in which shapes, modes and saves keep changing."""

import numpy as np
import pytest
from support.models import Cube

import graph
from graph import BudgetError, Builder, GraphError, checkpoint, nn, ops, optim, scan
from graph.compile.leased import LeasedPlan
from graph.compile.step.planner import Planner
from soak.leaks import SHAPES, soak

CLASSES, WIDTH = 7, 4


class Model(nn.Module):
    """It saves for backward in a checkpoint, a scan and a custom node."""

    def __init__(self, b):
        super().__init__()
        rng, self.cube = np.random.default_rng(0), lambda x: b.add(Cube(), x)
        self.table, self.drop = nn.Embedding(CLASSES, WIDTH, rng=rng), nn.Dropout(0.1)
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, CLASSES, rng=rng)

    def forward(self, ids):
        xs = checkpoint(lambda ids: self.drop(self.table(ids)), ids)
        last, _ = scan(lambda h, x: (ops.tanh(h + x), None), xs[0], xs)
        return self.head(self.norm(self.cube(last)))


def batch(shape):
    rng, length, rows = np.random.default_rng(shape), 2 + shape % 6, 2 + shape // 6
    return rng.integers(0, CLASSES, (length, rows)), rng.integers(0, CLASSES, rows)


class Loop:
    def __init__(self, folder):
        b = Builder()
        self.model, self.path, self.arena = Model(b), folder / "run.safetensors", b.arena
        self.g = b.build(ops.cross_entropy(self.model(b.input("x")), b.input("y")))
        self.opt = optim.AdamW(self.g.parameters(), max_grad_norm=1.0)
        self.batches, self.mode = [*map(batch, range(SHAPES + 1))], 0

    def step(self, count, shape, mode):
        if mode != self.mode:
            self.mode, self.g.training = mode, mode != 1
            self.model.norm.train(mode != 2)
            self.model.table.weight.requires_grad = mode != 3
        self.opt.param_groups[0]["lr"] = 1e-3 / (1 + count * 1e-5)
        x, y = self.batches[shape]
        if count % 100 == 0:
            with pytest.raises(GraphError, match=str(CLASSES)):
                self.train(count, x, y + CLASSES)
        if count % 250 == 0:
            self.model.load_state_dict(self.model.state_dict())
        if count % 500 == 0:
            graph.save(self.path, self.g, self.opt, {"step": count})
            assert graph.load(self.path, self.g, self.opt) == {"step": count}
        assert np.isfinite(self.train(count, x, y))


class Uncompiled(Loop):
    def train(self, count, x, y):
        if count % 20 == 0:
            self.g.forward(x, y)  # its saves are dropped with no backward
        loss = self.g.forward(x, y)
        if count % 10 == 0:
            self.arena.reset(retain=count % 20 == 0)
        self.g.backward()
        self.opt.step()
        self.opt.zero_grad()
        return loss


class Compiled(Loop):
    """Beside its main step it has one that is forward only, and one in the least memory."""

    def __init__(self, folder):
        super().__init__(folder)
        self.main, self.evaluate = self.g.compile(self.opt), self.g.compile()
        with pytest.raises(BudgetError) as refused:
            self.g.compile(self.opt, memory_budget=1)(*self.batches[0])
        self.budget, self.lean = refused.value.least_bytes, None

    def train(self, count, x, y):
        if count % 5000 == 1:
            self.lean = self.g.compile(self.opt, memory_budget=self.budget)
        if count % 100 == 1:  # these have shape 0 and mode 0
            self.lean(x, y), self.evaluate(x, y)
        if count % 50 == 0:
            self.arena.reset()
        if count % 2500 == 0:
            self.arena.trim()
        return self.main(x, y)


def uncompiled():
    soak("forward, backward and opt.step", Uncompiled, (LeasedPlan, "__init__"))


def compiled():
    soak("a compiled step", Compiled, (Planner, "plan"))
