"""A training step on a large embedding table, of which each call looks up a few rows.

The model is a bag of words: the mean of an example's rows, a linear layer and a cross-entropy.
"""

import time
from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
from tables import print_table

from arena import format_size
from graph import Builder, Parameter, nn, ops, optim

SIZES = 200_000, 2_000_000
WIDTH, BATCH, WORDS, CLASSES = 32, 256, 16, 10
BATCHES = 256  # so many that a call does not find its rows in the cache from their last use
SECONDS = 0.3

Step = Callable[[Any, Any], Any]


def ours(table: np.ndarray, kind: str) -> Step:
    b, weight, head = Builder(), Parameter(table), nn.Linear(WIDTH, CLASSES)
    logits = head(ops.embedding(b.input("ids"), weight).mean(1))
    g = b.build(ops.cross_entropy(logits, b.input("targets")))
    return g.compile([getattr(optim, kind)([weight]), optim.SGD(head.parameters())])


def pytorch(table: np.ndarray, kind: str, sparse: bool, compiles: bool = False) -> Step:
    import torch

    from graph.torch import compile_step

    bag = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(table), freeze=False, sparse=sparse)
    head = torch.nn.Linear(WIDTH, CLASSES)
    if kind == "SGD":
        optimizers = [torch.optim.SGD([bag.weight, *head.parameters()])]
    else:
        own = (
            torch.optim.SparseAdam([bag.weight])
            if sparse
            else torch.optim.Adam([bag.weight], fused=True)
        )
        optimizers = [own, torch.optim.SGD(head.parameters())]

    def loss_of(ids: Any, targets: Any) -> Any:
        return torch.nn.functional.cross_entropy(head(bag(ids)), targets)

    def eager(ids: Any, targets: Any) -> None:
        loss_of(ids, targets).backward()
        for it in optimizers:
            it.step()
            it.zero_grad()

    step = compile_step(loss_of, optimizers) if compiles else eager

    def run(ids: np.ndarray, targets: np.ndarray) -> Any:
        return step(torch.from_numpy(ids), torch.from_numpy(targets))

    run.__dict__["compiled"] = step if compiles else None
    return run


def measure(step: Step, rows: int) -> float:
    """The median seconds of a call, after as long a time to warm up."""
    rng = np.random.default_rng(0)
    batches = cycle(rng.integers(rows, size=(BATCHES, BATCH, WORDS)))
    targets = rng.integers(CLASSES, size=BATCH)
    for _ in range(2):
        times: list[float] = []
        while len(times) < 3 or sum(times[1:]) < SECONDS:
            ids, start = next(batches), time.perf_counter()
            step(ids, targets)
            times.append(time.perf_counter() - start)
    return float(np.median(times))


SIDES: dict[str, Callable[[np.ndarray, str], Step]] = {
    "pinarena": ours,
    "compile_step": lambda table, kind: pytorch(table, kind, sparse=True, compiles=True),
    "PyTorch, sparse": lambda table, kind: pytorch(table, kind, sparse=True),
    "PyTorch, dense": lambda table, kind: pytorch(table, kind, sparse=False),
}


def row_of(kind: str, side: str, table: np.ndarray) -> list[str]:
    seconds = []
    for rows in SIZES:
        step = SIDES[side](table[:rows], kind)
        seconds.append(measure(step, rows))
    plan = getattr(getattr(step, "compiled", step), "plan", None)
    times = [f"{it * 1e3:.3f}" for it in seconds]
    growth = f"{seconds[1] / seconds[0]:.2f}x"
    return [f"{kind}, {side}", *times, growth, format_size(plan.peak_bytes) if plan else ""]


def report() -> None:
    table = np.random.default_rng(0).random((SIZES[-1], WIDTH), "float32")
    print_table(
        f"One step that looks up {BATCH * WORDS:,} rows of width {WIDTH}. Where PyTorch's gradient "
        "is dense, fused Adam stands in for SparseAdam",
        ["", *[f"ms at {rows:,} rows" for rows in SIZES], "growth", "plan"],
        (row_of(kind, side, table) for kind in ("SGD", "SparseAdam") for side in SIDES),
    )
