"""Time and memory at the usual size and at ten times it. Prints a Markdown table, and fails if
either grows by more than TARGET.

Time is the process's CPU time on one thread, the least of several runs that take turns. Memory is
the arena's high water plus the peak of Python's and NumPy's allocations, from one further run.
"""

import argparse
import gc
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from tables import print_table

import graph
from arena import Arena, format_size
from graph import BudgetError, Builder, Graph, Value, nn, ops, optim

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gpt import GPT, Config

TARGET = 15  # tenfold, with room for the caches that the larger size outgrows

Run = Callable[[], object]
Case = Callable[[Arena, int], Run]
ROWS = np.ones((8, 16), np.float32)


def deep_graph(arena: Arena, nodes: int) -> Graph:
    b = Builder(arena)
    x: Value = b.input("x")
    for _ in range(nodes // 4):
        x = x + ops.tanh(nn.Linear(16, 16)(ops.layer_norm(x)))
    return b.build(x.mean())


def gpt_graph(arena: Arena) -> Graph:
    b = Builder(arena)
    return b.build(ops.cross_entropy(GPT(Config(vocabulary=96))(b.input("x")), b.input("y")))


def training(g: Graph, inputs: tuple[np.ndarray, ...], compiled: bool) -> Run:
    opt = optim.AdamW(g.parameters())

    def uncompiled() -> None:
        g.forward(*inputs)
        g.backward()
        opt.step()
        opt.zero_grad()

    step = partial(g.compile(opt), *inputs) if compiled else uncompiled
    step()
    return step


def building(arena: Arena, nodes: int) -> Run:
    return lambda: deep_graph(arena, nodes)


def planning(arena: Arena, nodes: int) -> Run:
    g = deep_graph(arena, nodes)
    return lambda: g.compile(optim.AdamW(g.parameters()))(ROWS)


def least_budget(arena: Arena, layers: int) -> Run:
    b = Builder(arena)
    x: Value = b.input("x")
    for _ in range(layers):
        x = ops.tanh(nn.Linear(64, 64)(x))
    g = b.build(x.mean())

    def run() -> int:
        try:
            g.compile(optim.AdamW(g.parameters()), memory_budget=1)(np.ones((1024, 64), np.float32))
        except BudgetError as error:
            return error.least_bytes
        raise SystemExit("a budget of one byte was accepted")

    return run


def deep_step(compiled: bool) -> Case:
    return lambda arena, nodes: training(deep_graph(arena, nodes), (ROWS,), compiled)


def gpt_step(compiled: bool) -> Case:
    def make(arena: Arena, batch: int) -> Run:
        x, y = np.random.default_rng(0).integers(0, 96, (2, batch, 64))
        return training(gpt_graph(arena), (x, y), compiled)

    return make


def churn(arena: Arena, count: int) -> Run:
    """Fills the arena, frees a random half, fills the holes, and resets under pins."""
    rng = np.random.default_rng(0)
    sizes, order = rng.integers(1, 4096, count).tolist(), rng.permutation(count).tolist()

    def run() -> None:
        blocks = [arena.alloc(size) for size in sizes]
        for index in order[::2]:
            arena.free(blocks[index])
        pins = [arena.hold(arena.alloc(size)) for size in sizes[::2]]
        arena.reset()
        del pins
        arena.reset()

    return run


def reporting(arena: Arena, count: int) -> Run:
    for index in range(count):
        arena.pin(arena.alloc(64, f"label {index % 100}"))
    return arena.report


CASES: dict[str, tuple[Case, int, str]] = {
    "build a graph": (building, 400, "nodes"),
    "plan a step": (planning, 400, "nodes"),
    "find the least budget": (least_budget, 25, "layers"),
    "deep step, uncompiled": (deep_step(False), 400, "nodes"),
    "deep step, compiled": (deep_step(True), 400, "nodes"),
    "GPT step, uncompiled": (gpt_step(False), 8, "rows"),
    "GPT step, compiled": (gpt_step(True), 8, "rows"),
    "allocate, free, pin, reset": (churn, 2000, "blocks"),
    "report": (reporting, 2000, "blocks"),
}


def seconds(run: Run) -> float:
    gc.collect()
    start = time.process_time()
    run()
    return time.process_time() - start


def memory(case: Case, size: int) -> int:
    arena = Arena()
    tracemalloc.start()
    case(arena, size)()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak + arena.stats().high_water


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    graph.set_num_threads(1)
    rows, misses = [], []
    for name, (case, size, unit) in CASES.items():
        sizes = size, 10 * size
        runs = [case(Arena(), n) for n in sizes]
        quick, slow = np.min([[seconds(run) for run in runs] for _ in range(rounds)], axis=0)
        del runs
        small, large = (memory(case, n) for n in sizes)
        timing = f"{1000 * quick:.3g} ms", f"{slow / quick:.1f}x"
        rows.append(
            [name, f"{size:,} {unit}", *timing, format_size(small), f"{large / small:.1f}x"]
        )
        if max(slow / quick, large / small) > TARGET:
            misses.append(name)
    header = ["work", "size", "time", "at ten times", "memory", "at ten times"]
    print_table("Growth", header, rows)
    if misses:
        sys.exit(f"grew more than {TARGET}-fold: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
