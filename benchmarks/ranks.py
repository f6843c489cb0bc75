"""Data-parallel training on two MPI ranks beside one process, on this machine.

Every rank has one thread and a workload's whole batch, so two ranks do twice the work in a call.
One process with two threads takes both batches. Each round starts new processes.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from steps.on_pinarena import make_graph, make_optimizer
from steps.report import duration, mib
from steps.workloads import WORKLOADS
from tables import print_table

import graph
from graph.communicators import communicator_of

NAMES = ["mlp-mnist", "gpt-tiny", "gpt-mid"]
BURST_SECONDS = 0.4


class Layout(NamedTuple):
    ranks: int
    threads: int
    accumulate: int = 1


LAYOUTS = {
    "1 process": Layout(1, 1),
    "1 process, 2 threads": Layout(1, 2),
    "2 ranks": Layout(2, 1),
    "1 process, accumulate=4": Layout(1, 1, 4),
    "2 ranks, accumulate=4": Layout(2, 1, 4),
}


def seconds_each(work: Callable[[], object], comm: Any) -> float:
    """The median on the slowest rank. All ranks make the same number of calls."""

    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    once()  # the first call makes the plan
    count = max(3, round(BURST_SECONDS / max(comm.allgather(once()))))
    return max(comm.allgather(median(once() for _ in range(count))))


def measure(name: str, layout: Layout) -> dict[str, float]:
    """On each rank: the seconds of a call, and of a bare all-reduce of as many bytes."""
    from mpi4py import MPI

    comm, workload = MPI.COMM_WORLD, WORKLOADS[name]
    if comm.Get_size() != layout.ranks:
        raise SystemExit("this mpiexec does not belong to the MPI library that mpi4py uses")
    graph.set_num_threads(layout.threads)
    g = make_graph(workload, workload.weights())
    shared = comm if layout.ranks > 1 else None
    step = g.compile(make_optimizer(g), accumulate=layout.accumulate, comm=shared)
    # Targets keep changing, so that the gradients keep an ordinary size.
    pool = workload.batches()[comm.Get_rank() :: layout.ranks]
    batches = [
        [np.concatenate(parts) for parts in zip(*pool[at : at + layout.threads])]
        for at in range(0, len(pool), layout.threads)
    ]

    def update() -> None:
        for _ in range(layout.accumulate):
            batches.append(batches.pop(0))
            step(*batches[0])

    flat = np.zeros(workload.weight_bytes() // 4 // layout.ranks * layout.ranks, "float32")
    figures = {"call": seconds_each(update, comm) / layout.accumulate}
    if shared:
        all_reduce = partial(communicator_of(comm).sum_in_rank_order, flat, layout.ranks)
        figures["all-reduce"] = seconds_each(all_reduce, comm)
    return figures


def launch(label: str, names: list[str]) -> dict[str, dict[str, float]]:
    beside = Path(sys.executable).with_name("mpiexec")
    command = [str(beside) if beside.exists() else "mpiexec", "-n", str(LAYOUTS[label].ranks)]
    command += [sys.executable, "-m", "mpi4py", __file__, "--layout", label, "--only", *names]
    return json.loads(subprocess.check_output(command).splitlines()[0])


def report(runs: dict[str, list[dict[str, dict[str, float]]]], names: list[str]) -> None:
    def typical(label: str, name: str, figure: str = "call") -> float:
        return median(run[name][figure] for run in runs[label])

    def cell(label: str, name: str) -> str:
        layout = LAYOUTS[label]
        alone = next(k for k, it in LAYOUTS.items() if it == Layout(1, 1, layout.accumulate))
        gain = layout.ranks * layout.threads * typical(alone, name) / typical(label, name)
        return duration(typical(label, name)) + ("" if label == alone else f" ({gain:.2f}x)")

    rows = [[label, *(cell(label, name) for name in names)] for label in LAYOUTS]
    rows.append(["gradients, MiB", *(mib(WORKLOADS[name].weight_bytes()) for name in names)])
    bare = [duration(typical("2 ranks", name, "all-reduce")) for name in names]
    title = "Time for a call, and rows a second over those of one process with one thread"
    print_table(title, ["", *names], [*rows, ["their all-reduce alone", *bare]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layout", choices=LAYOUTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.layout:
        figures = {name: measure(name, LAYOUTS[args.layout]) for name in args.only}
        sys.stdout.write(json.dumps(figures) + "\n")  # every rank has the same
        return
    runs: dict[str, list] = {label: [] for label in LAYOUTS}
    for label in [*LAYOUTS] * args.rounds:
        runs[label].append(launch(label, args.only))
    report(runs, args.only)


if __name__ == "__main__":
    main()
