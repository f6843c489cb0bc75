"""Data-parallel training on two MPI ranks beside one process, on this machine.

Every rank has one thread and a workload's whole batch, so two ranks do twice the work in a call.
One process with two threads takes both batches. Each round starts new processes.
A second table shows what summing during backward gains, also over simulated slower links.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from math import inf
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from steps.on_pinarena import make_graph, make_optimizer
from steps.report import duration, mib
from steps.workloads import WORKLOADS
from tables import print_table
from timing import seconds_of

import graph
from graph.distributed import buckets
from graph.distributed.adapters import communicator_of
from graph.distributed.communicators import (
    Arrays,
    Communicator,
    Transfer,
    complete,
)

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


OVERLAP, OVERLAPPED, TURNS = "overlap", "gpt-mid", 5  # the smaller workloads have one bucket
WAYS = {"after backward": inf, "during backward": buckets.BUCKET_BYTES}
LINKS = {
    "this machine's memory": (0, inf),
    "simulated 10 Gbit/s, 50 µs": (50e-6, 10e9),
    "simulated 10 Gbit/s, 2 ms": (2e-3, 10e9),
    "simulated 2.5 Gbit/s, 100 µs": (100e-6, 2.5e9),
    "simulated 1 Gbit/s, 100 µs": (100e-6, 1e9),
}


class SimulatedLink(Communicator):
    """Holds each transfer back until a link would have carried it, from when the last rank started
    it. As with a network card, that takes no CPU time. The ranks share this machine's clock."""

    latency, bits_a_second = 0.0, inf

    def __init__(self, real: Communicator) -> None:
        self._real, self.rank, self.size = real, real.rank, real.size

    def all_to_all(self, sent: Arrays, received: Arrays) -> Transfer:
        bits = 8 * sum(array.nbytes for array, _ in self._messages(sent))
        starts = np.full((self.size, 1), time.perf_counter())
        clocks = self._real.all_to_all([starts[self.rank]] * self.size, [*starts])
        real, delay = self._real.all_to_all(sent, received), bits / self.bits_a_second

        def test() -> bool:
            arrived = real.test() and clocks.test()
            return arrived and time.perf_counter() >= starts.max() + self.latency + delay

        def wait() -> None:
            while not test():
                pass

        return Transfer(test, wait)

    def all_gather(self, item: Any) -> list[Any]:
        return self._real.all_gather(item)

    def _broadcast(self, array: np.ndarray) -> None:
        self._real.broadcast(array)


def seconds_each(work: Callable[[], object], comm: Any) -> float:
    """The median on the slowest rank. All ranks make the same number of calls."""
    once = partial(seconds_of, work)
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
        (ranks := communicator_of(comm)).reserve(flat.nbytes)
        all_reduce = partial(ranks.sum_in_rank_order, flat, layout.ranks)
        figures["all-reduce"] = seconds_each(lambda: complete(all_reduce()), comm)
    return figures


def measure_overlap(name: str) -> dict[str, float]:
    """On each rank: the seconds of a call over each link, in each way. The ways take turns."""
    from mpi4py import MPI

    comm, workload, figures = MPI.COMM_WORLD, WORKLOADS[name], dict[str, float]()
    graph.set_num_threads(1)
    batches = cycle(workload.batches()[comm.Get_rank() :: 2])
    link, steps = SimulatedLink(communicator_of(comm)), {}
    for way, bucket_bytes in WAYS.items():
        g = make_graph(workload, workload.weights())
        steps[way] = g.compile(make_optimizer(g), comm=link)
        with mock.patch.object(buckets, "BUCKET_BYTES", bucket_bytes):
            steps[way](*next(batches))
    for label in LINKS:
        link.latency, link.bits_a_second = LINKS[label]
        times: dict[str, list[float]] = {way: [] for way in WAYS}
        for way in [*WAYS] * TURNS:
            comm.Barrier()
            times[way].append(seconds_of(partial(steps[way], *next(batches))))
        figures |= {f"{label}, {way}": max(comm.allgather(median(times[way]))) for way in WAYS}
    return figures


def launch(label: str, ranks: int, names: list[str]) -> dict[str, dict[str, float]]:
    beside = Path(sys.executable).with_name("mpiexec")
    command = [str(beside) if beside.exists() else "mpiexec", "-n", str(ranks)]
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


def report_overlap(runs: list[dict[str, float]]) -> None:
    rows = []
    for label in LINKS:
        after, during = [median(run[f"{label}, {way}"] for run in runs) for way in WAYS]
        rows.append([label, duration(after), f"{duration(during)} ({after / during:.2f}x)"])
    title = f"Time for a call of {OVERLAPPED} on two ranks, by when gradients are summed"
    print_table(title, ["link", *WAYS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layout", choices=[*LAYOUTS, OVERLAP], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.layout:
        layout = LAYOUTS.get(args.layout)
        figures = {it: measure(it, layout) if layout else measure_overlap(it) for it in args.only}
        sys.stdout.write(json.dumps(figures) + "\n")  # every rank has the same
        return
    runs: dict[str, list] = {label: [] for label in LAYOUTS}
    for label in [*LAYOUTS] * args.rounds:
        runs[label].append(launch(label, LAYOUTS[label].ranks, args.only))
    report(runs, args.only)
    if OVERLAPPED in args.only:
        report_overlap([launch(OVERLAP, 2, [OVERLAPPED])[OVERLAPPED] for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
