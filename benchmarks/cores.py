"""A model, not a measurement, of how a compiled step scales to more cores than this machine has.

The step is planned for N threads and run on one, which times every task and the serial code between
jobs. The tasks are then scheduled on N cores as the pool would schedule them. The speed-up is the
total work, which is the time of a plan for one thread, over that schedule's critical path. So work
that each thread repeats counts as a loss. The model knows nothing of memory bandwidth, or of the
cost of moving data between the caches of two cores. A run on two threads shows what that hides.
"""

import argparse
import statistics
import timeit
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from pool_model import Job, Timing, barrier_seconds, critical_path
from steps.on_pinarena import make_graph, make_optimizer
from steps.workloads import WORKLOADS
from tables import print_table

from graph.compile.ir import LOOP, is_kernel
from graph.compile.profile import detail_of
from graph.engines import instructions as op

TURN_SECONDS = 0.02


class Recorder:
    """A workload's step for some threads. It keeps the least time of each task over its runs."""

    def __init__(self, name: str, threads: int) -> None:
        workload = WORKLOADS[name]
        g: Any = make_graph(workload, workload.weights())
        g.engine.threads = self.threads = threads
        self._step = g.compile(make_optimizer(g))
        self._arrays, entry = self._step._prepare(workload.batches()[0], {}, None)
        self._replay = self._step._bind(entry)[0].__self__
        self._serial: Any = np.inf
        self._tasks: Any = np.inf

    def record(self) -> None:
        self._code, times, rows = self._replay.recorded([], self._arrays)
        started, seconds, self._widths, self._numbers = rows.T
        self._owners = np.searchsorted(times, started, "right") - 1
        in_tasks = np.bincount(self._owners, seconds, len(self._code))
        self._serial = np.minimum(self._serial, np.diff(times) - in_tasks)
        self._tasks = np.minimum(self._tasks, seconds)

    def timings(self) -> list[Timing]:
        code = self._step.plan.trace.instructions
        names = (
            f"{it.kernel} {detail_of(it)}" for it in code if is_kernel(it) or it.kernel == LOOP
        )
        timings = [
            Timing(next(names) if opcode in (op.LAUNCH, op.LOOP) else "no kernel", serial, [])
            for (opcode, *_), serial in zip(self._code, self._serial.tolist())
        ]
        edges = [*np.flatnonzero(self._numbers == 0), len(self._numbers)]
        for start, end in pairwise(edges):
            job = Job(int(self._widths[start]), self._tasks[start:end].tolist())
            timings[self._owners[start]].jobs.append(job)
        return timings

    def path(self) -> float:
        timings = self.timings()
        for at, count, threads, _ in reversed(self._replay.stages()):
            timings[at : at + count] = [Timing("", 0, [Job(threads, timings[at : at + count])])]
        return sum(critical_path(it, self.threads) for it in timings)

    def measure(self) -> float:
        """The seconds of a real run."""
        timer = timeit.Timer(lambda: self._replay.run([], self._arrays))
        runs = 1 + int(TURN_SECONDS / timer.timeit(1))
        return timer.timeit(runs) / runs


def print_losses(name: str, alone: Sequence[Timing], shared: Sequence[Timing], n: int) -> None:
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(7))
    for it in alone:
        totals[it.name][1] += it.work
    for it in shared:
        tasks = sum(len(job.tasks) for job in it.jobs)
        totals[it.name] += 1, 0, it.work, it.serial, critical_path(it, n), len(it.jobs), tasks
    rows = [
        [kernel[:72], f"{calls:.0f}"]
        + [f"{1e6 * seconds:.0f}" for seconds in (path - one / n, one, work, serial, path)]
        + [f"{count / max(calls, 1):.0f}" for count in (jobs, tasks)]
        for kernel, (calls, one, work, serial, path, jobs, tasks) in sorted(
            totals.items(), key=lambda item: item[1][1] / n - item[1][4]
        )
    ]
    header = ["", "calls", "lost", "work for 1", f"work for {n}", "serial", "path", "jobs", "tasks"]
    title = f"{name}: the launches that lose the most if none overlap, in microseconds"
    print_table(title, header, rows[:16])


def model(name: str, threads: int, repeat: int, losses: bool) -> list[str]:
    one, two, many = recorders = [Recorder(name, n) for n in (1, 2, threads)]
    for recorder in repeat * recorders:
        recorder.record()
    if losses:
        print_losses(name, one.timings(), many.timings(), threads)
    alone, shared = (sum(it.work for it in plan.timings()) for plan in (one, many))
    work, path = min(alone, shared), many.path()
    measured = statistics.median(one.measure() / two.measure() for _ in range(repeat))
    times = [f"{1e3 * it:.3f}" for it in (alone, shared, path)]
    return [name, *times, f"{work / path:.1f}x", f"{work / two.path():.2f}x", f"{measured:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    trained = [name for name, it in WORKLOADS.items() if it.trains and "shapes" not in name]
    parser.add_argument("workloads", nargs="*", default=trained)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--repeat", type=int, default=7, help="the runs of each plan")
    parser.add_argument("--losses", action="store_true", help="list the launches that lose most")
    args = parser.parse_args()
    n = args.threads
    rows = [model(name, n, args.repeat, args.losses) for name in args.workloads]
    print_table(
        f"A model of {n} cores, not a measurement. Times are in ms, and a barrier of all threads "
        f"is taken to cost {1e6 * barrier_seconds(n):.1f} us",
        [
            "",
            "work for 1",
            f"work for {n}",
            "critical path",
            f"model of {n}",
            "model of 2",
            "measured on 2",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
