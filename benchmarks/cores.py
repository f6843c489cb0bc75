"""A model, not a measurement, of how a compiled step scales to more cores than this machine has.

The step is planned for N threads and run on one, which times every task and the serial code between
jobs. The tasks are then scheduled on N cores as the pool would schedule them. The speed-up is the
total work, which is the time of a plan for one thread, over that schedule's critical path. So work
that each thread repeats counts as a loss. The model knows nothing of memory bandwidth, or of the
cost of moving data between the caches of two cores.
"""

import argparse
import heapq
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from steps.on_pinarena import make_graph, make_optimizer
from steps.workloads import WORKLOADS
from tables import print_table

import graph
from graph.compile.ir import LOOP, is_kernel
from graph.compile.profile import detail_of
from graph.engines import instructions as op

SECONDS_PER_DOUBLING = 0.5e-6
"""What it costs to publish a job and to join it, for each doubling of its threads."""


class Job(NamedTuple):
    threads: int
    tasks: list[float]


class Timing(NamedTuple):
    """One instruction of a replay."""

    name: str
    serial: float
    jobs: list[Job]

    @property
    def work(self) -> float:
        return self.serial + sum(sum(job.tasks) for job in self.jobs)


class Recorder:
    """A workload's step for some threads. It keeps the least time of each task over its runs."""

    def __init__(self, name: str, threads: int) -> None:
        graph.set_num_threads(threads)
        workload = WORKLOADS[name]
        g = make_graph(workload, workload.weights())
        self._step: Any = g.compile(make_optimizer(g))
        self._arrays, entry = self._step._prepare(workload.batches()[0], {}, None)
        self._replay = self._step._bind(entry)[0].__self__
        self._serial: Any = np.inf
        self._tasks: Any = np.inf

    def record(self) -> None:
        self._code, times, rows = self._replay.recorded([], self._arrays)
        started, seconds, self._threads, self._numbers = rows.T
        self._owners = np.searchsorted(times, started, "right") - 1
        in_tasks = np.bincount(self._owners, seconds, len(self._code))
        self._serial = np.minimum(self._serial, np.diff(times) - in_tasks)
        self._tasks = np.minimum(self._tasks, seconds)

    def timings(self) -> list[Timing]:
        launches = (it for it in self._step.plan.trace.instructions if _is_native(it))
        timings = []
        for (opcode, *_), serial in zip(self._code, self._serial.tolist()):
            it = next(launches) if opcode in (op.LAUNCH, op.LOOP) else None
            timings.append(
                Timing(f"{it.kernel} {detail_of(it)}" if it else "no kernel", serial, [])
            )
        for at, threads, number, seconds in zip(
            self._owners, self._threads, self._numbers, self._tasks.tolist()
        ):
            if number == 0:
                timings[at].jobs.append(Job(int(threads), []))
            timings[at].jobs[-1].tasks.append(seconds)
        return timings


def _is_native(it: Any) -> bool:
    return is_kernel(it) or it.kernel == LOOP


def job_seconds(job: Job) -> float:
    """Each thread takes tasks from the front of its share, and then from the back of another."""
    n, count = job.threads, len(job.tasks)
    shares = [deque(job.tasks[count * t // n : count * (t + 1) // n]) for t in range(n)]
    free = [(share.popleft(), t) for t, share in enumerate(shares)]
    heapq.heapify(free)
    for _ in range(count - n):
        now, t = free[0]
        victim = next(shares[v % n] for v in range(t, t + n) if shares[v % n])
        heapq.heapreplace(free, (now + (victim.popleft() if shares[t] else victim.pop()), t))
    return max(free)[0] + SECONDS_PER_DOUBLING * math.log2(n)


def span(it: Timing) -> float:
    return it.serial + sum(map(job_seconds, it.jobs))


def print_losses(name: str, alone: Sequence[Timing], shared: Sequence[Timing], n: int) -> None:
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(7))
    for it in alone:
        totals[it.name][1] += it.work
    for it in shared:
        tasks = sum(len(job.tasks) for job in it.jobs)
        totals[it.name] += 1, 0, it.work, it.serial, span(it), len(it.jobs), tasks
    rows = [
        [kernel[:72], f"{calls:.0f}"]
        + [f"{1e6 * seconds:.0f}" for seconds in (path - one / n, one, work, serial, path)]
        + [f"{count / max(calls, 1):.0f}" for count in (jobs, tasks)]
        for kernel, (calls, one, work, serial, path, jobs, tasks) in sorted(
            totals.items(), key=lambda item: item[1][1] / n - item[1][4]
        )
    ]
    header = ["", "calls", "lost", "work for 1", f"work for {n}", "serial", "path", "jobs", "tasks"]
    print_table(f"{name}: the launches that lose the most, in microseconds", header, rows[:16])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    trained = [name for name, it in WORKLOADS.items() if it.trains and "shapes" not in name]
    parser.add_argument("workloads", nargs="*", default=trained)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--repeat", type=int, default=7, help="the runs of each plan")
    parser.add_argument("--losses", action="store_true", help="list the launches that lose most")
    args = parser.parse_args()
    rows, n = [], args.threads
    for name in args.workloads:
        recorders = Recorder(name, 1), Recorder(name, n)
        for recorder in args.repeat * recorders:
            recorder.record()
        alone, shared = (recorder.timings() for recorder in recorders)
        works = [sum(it.work for it in timings) for timings in (alone, shared)]
        path = sum(map(span, shared))
        rows.append(
            [name, *(f"{1e3 * it:.3f}" for it in (*works, path)), f"{min(works) / path:.1f}x"]
        )
        if args.losses:
            print_losses(name, alone, shared, n)
    barrier = 1e6 * SECONDS_PER_DOUBLING * math.log2(n)
    print_table(
        f"A model of {n} cores, not a measurement, in ms; a barrier of all costs {barrier:.1f} us",
        ["", "work for 1", f"work for {n}", "critical path", "speed-up"],
        rows,
    )


if __name__ == "__main__":
    main()
