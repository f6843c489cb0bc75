"""What subnormal gradients cost a compiled forward and backward, and what flushing gives back."""

import time
from contextlib import nullcontext
from typing import Any

import numpy as np
from tables import print_table

import graph
from graph import Builder, nn, ops

BATCH, WIDTH = 64, 256
SUBNORMAL = 1e-40
ROUNDS = 9

# How many of the batch's rows have a subnormal upstream gradient.
SHARES = {"none": 0, "1 of 64": 1, "8 of 64": 8, "all": BATCH}


def make_step() -> graph.Step:
    b, rng = Builder(), np.random.default_rng(0)
    first, second = (nn.Linear(WIDTH, WIDTH, rng=rng) for _ in range(2))
    y = second(ops.gelu(first(b.input("x"))))
    return b.build((y * b.input("upstream")).sum()).compile(backward=True)


def seconds(step: graph.Step, inputs: tuple[Any, ...], flush: bool) -> float:
    with graph.flush_denormals() if flush else nullcontext():
        start = time.perf_counter()
        step(*inputs)
        return time.perf_counter() - start


def main() -> None:
    graph.set_num_threads(1)
    x, normal = np.random.default_rng(0).standard_normal((2, BATCH, WIDTH), np.float32)
    best: dict[tuple[str, bool], float] = {}
    cases = {}
    for name, rows in SHARES.items():
        upstream = normal.copy()
        upstream[:rows] *= SUBNORMAL
        for flush in (False, True):
            cases[name, flush] = make_step(), (x, upstream), flush
    for _ in range(ROUNDS):  # interleaved, so that a slow spell falls on all alike
        for key, case in cases.items():
            best[key] = min(best.get(key, np.inf), seconds(*case), seconds(*case))

    def cell(name: str, flush: bool) -> str:
        return f"{best[name, flush] * 1e3:.2f} ms ({best[name, flush] / best['none', False]:.1f}x)"

    print_table(
        f"Two {WIDTH}-wide layers, batch {BATCH}, float32, one thread, {graph.provenance()['isa']}",
        ["rows with subnormal gradients", "default", "under `flush_denormals()`"],
        [[name, cell(name, False), cell(name, True)] for name in SHARES],
    )


if __name__ == "__main__":
    main()
