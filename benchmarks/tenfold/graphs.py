"""Graphs that grow in depth, in width, in parameters and in length."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from arena import Arena
from graph import (
    BudgetError,
    Builder,
    Graph,
    Node,
    Parameter,
    Value,
    checkpoint,
    nn,
    ops,
    optim,
    scan,
)
from tenfold import Case, Cases, Run

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from gpt import GPT, Config

Model = Callable[[Builder, Value, int], Value]
ROWS = np.ones((8, 16), np.float32)


class Negate(Node):
    def forward(self, x: Any) -> Any:
        return -x

    def backward(self, grad: Any, x: Any) -> Any:
        return (-grad,)

    def infer(self, x: Any) -> Any:
        return x.shape, x.dtype


def deep(b: Builder, x: Value, nodes: int) -> Value:
    for _ in range(nodes // 4):
        x = x + ops.tanh(nn.Linear(16, 16)(ops.layer_norm(x)))
    return x


def wide(b: Builder, x: Value, nodes: int) -> Value:
    """One value has every branch as a reader, and one node reads every branch."""
    return ops.concatenate([ops.tanh(nn.Linear(16, 16)(x)) for _ in range(nodes // 2)], 1)


def tied(b: Builder, x: Value, nodes: int) -> Value:
    """A loop that is written out, so that one parameter has a gradient from every layer."""
    layer = nn.Linear(16, 16)
    for _ in range(nodes // 2):
        x = ops.tanh(layer(x))
    return x


def tables(b: Builder, x: Value, count: int) -> Value:
    """Each is large enough for a sparse update."""
    ids = x.astype("int64")[:, 0]
    for _ in range(count):
        x = x + ops.embedding(ids, Parameter(np.ones((256, 16), np.float32)))
    return x


def mixed(b: Builder, x: Value, layers: int) -> Value:
    """Each layer has a checkpoint, running statistics, a mask and a custom node."""
    for _ in range(layers):
        x = checkpoint(lambda x: ops.dropout(nn.BatchNorm1d(16)(x), 0.1), x)
        x = b.add(Negate(), x)
    return x


def nested(b: Builder, x: Value, nodes: int) -> Value:
    return ops.grad(deep(b, x, nodes).sum(), x)


def built(model: Model, arena: Arena, size: int) -> Graph:
    b = Builder(arena)
    return b.build(model(b, b.input("x"), size).mean())


def step_of(g: Graph, compiled: bool, kind: Any = optim.AdamW) -> Callable[..., object]:
    opt = kind(g.parameters())

    def uncompiled(*inputs: np.ndarray) -> None:
        g.forward(*inputs)
        g.backward()
        opt.step()
        opt.zero_grad()

    return g.compile(opt) if compiled else uncompiled


def building(arena: Arena, nodes: int) -> Run:
    return lambda: built(deep, arena, nodes)


def planning(model: Model, compiled: bool, kind: Any = optim.AdamW) -> Case:
    """An uncompiled step walks at its first call, and plans at its second."""

    def make(arena: Arena, size: int) -> Run:
        g = built(model, arena, size)

        def run() -> None:
            step = step_of(g if compiled else g.select(*g.outputs), compiled, kind)
            for _ in range(1 if compiled else 2):
                step(ROWS)

        return run

    return make


def searching(fits: bool) -> Case:
    """For half of the memory that the step would take, or for the least that it can."""

    def make(arena: Arena, layers: int) -> Run:
        # At both sizes its gradients are large enough to be applied during backward.
        b, rows = Builder(arena), np.ones((1024, 96), np.float32)
        x: Value = b.input("x")
        for _ in range(layers):
            x = ops.tanh(nn.Linear(96, 96)(x))
        g, budget = b.build(x.mean()), layers * rows.nbytes // 2 if fits else 1

        def run() -> None:
            try:
                g.compile(optim.AdamW(g.parameters()), memory_budget=budget)(rows)
            except BudgetError:
                assert not fits
            else:
                assert fits

        return run

    return make


def scanning(compiled: bool) -> Case:
    def make(arena: Arena, length: int) -> Run:
        xs = np.ones((length, *ROWS.shape), np.float32)

        def run() -> None:
            b, layer = Builder(arena), nn.Linear(16, 16)
            last, _ = scan(lambda h, x: (ops.tanh(layer(h) + x), None), ROWS, b.input("xs"))
            step = step_of(b.build(last.mean()), compiled)
            step(xs), step(xs)

        return run

    return make


def warm(step: Callable[..., object], *inputs: np.ndarray) -> Run:
    step(*inputs), step(*inputs)
    return partial(step, *inputs)


def deep_step(compiled: bool) -> Case:
    return lambda arena, nodes: warm(step_of(built(deep, arena, nodes), compiled), ROWS)


def gpt_step(compiled: bool) -> Case:
    def make(arena: Arena, batch: int) -> Run:
        b, model = Builder(arena), GPT(Config(vocabulary=96))
        g = b.build(ops.cross_entropy(model(b.input("x")), b.input("y")))
        return warm(step_of(g, compiled), *np.random.default_rng(0).integers(0, 96, (2, batch, 64)))

    return make


CASES: Cases = {
    "build a graph": (building, 400, "nodes"),
    "plan a deep step, uncompiled": (planning(deep, False), 400, "nodes"),
    "plan a deep step, compiled": (planning(deep, True), 400, "nodes"),
    "plan a wide step, uncompiled": (planning(wide, False), 200, "nodes"),
    "plan a wide step, compiled": (planning(wide, True), 200, "nodes"),
    "plan a step with tied weights": (planning(tied, True), 200, "nodes"),
    "plan a step with sparse updates": (planning(tables, True, optim.SGD), 60, "parameters"),
    "plan a step with Adagrad": (planning(wide, True, optim.Adagrad), 40, "parameters"),
    "plan custom nodes, uncompiled": (planning(mixed, False), 50, "layers"),
    "plan custom nodes, compiled": (planning(mixed, True), 50, "layers"),
    "plan second derivatives": (planning(nested, True), 16, "nodes"),
    "plan and run a scan, uncompiled": (scanning(False), 1000, "iterations"),
    "plan and run a scan, compiled": (scanning(True), 1000, "iterations"),
    "fit half the memory": (searching(True), 20, "layers"),
    "find the least budget": (searching(False), 20, "layers"),
    "deep step, uncompiled": (deep_step(False), 400, "nodes"),
    "deep step, compiled": (deep_step(True), 400, "nodes"),
    "GPT step, uncompiled": (gpt_step(False), 8, "rows"),
    "GPT step, compiled": (gpt_step(True), 8, "rows"),
}
