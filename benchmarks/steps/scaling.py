"""How the compiler behaves on very long graphs, and on very many shapes."""

import time
from itertools import product
from typing import cast

import numpy as np
from machine import resident_bytes

from graph import Builder, Value, nn, ops
from steps.models import Gpt
from steps.on_pinarena import make_graph, make_optimizer
from steps.workloads import WORKLOADS


def planning_seconds(nodes: int) -> float:
    """From `compile` to the end of the first training step of a deep residual network."""
    b = Builder()
    x: Value = b.input("x")
    for _ in range(nodes // 4):
        x = x + ops.tanh(nn.Linear(16, 16)(ops.layer_norm(x)))
    g = b.build(x.mean())
    optimizer = make_optimizer(g)
    began = time.perf_counter()
    g.compile(optimizer)(np.ones((8, 16), np.float32))
    return time.perf_counter() - began


def memory_over_shapes(marks: tuple[int, ...]) -> list[int]:
    """The process's memory after each of these counts of different shapes of gpt-tiny. The largest
    comes first, so that any later growth is a leak and not a larger workspace."""
    workload, rng = WORKLOADS["gpt-tiny"], np.random.default_rng(0)
    g = make_graph(workload, workload.weights())
    step = g.compile(make_optimizer(g))
    *shapes, largest = product(range(1, marks[-1] // 32 + 2), range(1, 33))
    sizes = []
    for count, shape in enumerate([largest, *rng.permutation(shapes)][: marks[-1]], 1):
        step(*rng.integers(cast(Gpt, workload.model).classes, size=(2, *shape)))
        if count in marks:
            sizes.append(resident_bytes())
    return sizes
