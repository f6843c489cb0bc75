"""Two processes that each want every core. Prints their total training rate beside that of one
alone, and fails if it falls below TARGET of that, as it does under a pool that only spins."""

import argparse
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from tables import print_table

import graph
from graph import Builder, ops, optim

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gpt import GPT, Config

TARGET = 0.8
BATCHES = (1, 16)  # the shorter the kernels, the more often threads wait for each other


def train_on_request(pipe: Connection) -> None:
    """Answers each (batch, seconds) with the steps a second that it made."""
    b = Builder()
    g = b.build(ops.cross_entropy(GPT(Config(vocabulary=96))(b.input("x")), b.input("y")))
    step = g.compile(optim.AdamW(g.parameters()))
    for batch, seconds in iter(pipe.recv, None):
        x, y = np.random.default_rng(0).integers(0, 96, (2, batch, 64))
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            step(x, y)
            steps += 1
        pipe.send(steps / elapsed)


def total_rate(pipes: list[Connection], batch: int, seconds: float) -> float:
    for pipe in pipes:
        pipe.send((batch, seconds))
    return sum(pipe.recv() for pipe in pipes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each turn")
    seconds = parser.parse_args().seconds
    context, pipes = multiprocessing.get_context("spawn"), []
    for _ in range(2):
        ours, theirs = context.Pipe()
        context.Process(target=train_on_request, args=(theirs,), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    rows, shares = [], []
    for batch in BATCHES:
        total_rate(pipes, batch, seconds)  # the first calls make the plans
        turns = [[total_rate(pipes[:n], batch, seconds) for n in (1, 2)] for _ in range(3)]
        alone, together = map(statistics.median, zip(*turns))
        shares.append(together / alone)
        rows.append([f"batch {batch}", f"{alone:.0f}", f"{together:.0f}", f"{shares[-1]:.2f}"])
    for pipe in pipes:
        pipe.send(None)
    title = f"GPT steps a second, with {graph.get_num_threads()} threads in each process"
    print_table(title, ["", "one process", "two, in all", "ratio"], rows)
    if min(shares) < TARGET:
        sys.exit(f"two processes made less than {TARGET:.0%} of the steps of one")


if __name__ == "__main__":
    main()
