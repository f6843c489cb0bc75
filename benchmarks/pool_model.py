"""Simulates csrc/kernels/pool.c on any number of cores, given the time of each task.

Each thread is a generator that yields the seconds that it is busy for, or None to wait for others.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

SECONDS_PER_DOUBLING = 0.5e-6
STEAL_PROBES, STEAL_STRIDE = 4, 599

Thread = Iterator[float | None]


class Job(NamedTuple):
    threads: int
    tasks: Sequence["float | Timing"]


class Timing(NamedTuple):
    """One instruction of a replay: its serial time, and its jobs in order."""

    name: str
    serial: float
    jobs: list[Job]

    @property
    def work(self) -> float:
        tasks = [task for job in self.jobs for task in job.tasks]
        return self.serial + sum(it.work if isinstance(it, Timing) else it for it in tasks)


def barrier_seconds(threads: int) -> float:
    """What publishing a job and joining it are taken to cost."""
    return SECONDS_PER_DOUBLING * math.log2(threads)


class _OpenJob:
    def __init__(self, job: Job, owner: int, team: int) -> None:
        n, self.unfinished = job.threads, len(job.tasks)
        edges = [-(-len(job.tasks) * t // n) for t in range(n + 1)]
        self.shares = [deque(job.tasks[start:end]) for start, end in pairwise(edges)]
        self.owner, self.first = owner, min(owner - owner % n, team - n)


class _Team:
    def __init__(self, size: int) -> None:
        self._size = size
        self._jobs: list[_OpenJob] = []

    def run(self, it: Timing, member: int, is_caller: bool = False) -> Thread:
        yield it.serial
        for job in it.jobs:
            yield barrier_seconds(job.threads)
            self._jobs.append(opened := _OpenJob(job, member, self._size))
            yield from self._work_on(opened, member)
            if is_caller:
                yield from self.serve(member, lambda job=opened: not job.unfinished)  # type: ignore[misc]
            while opened.unfinished:
                yield None

    def serve(self, member: int, is_done: Callable[[], bool] = lambda: False) -> Thread:
        seen = 0
        while not is_done():
            if seen == len(self._jobs):
                yield None
                continue
            job, seen = self._jobs[seen], seen + 1
            if 0 <= member - job.first < len(job.shares):
                yield from self._work_on(job, member)

    def _work_on(self, job: _OpenJob, member: int) -> Thread:
        empty, n = 0, len(job.shares)
        for i in range(n):
            share = job.shares[(member - job.first + i * STEAL_STRIDE) % n]
            empty = 0 if share or not i else empty + 1
            while share:
                task = share.pop() if i else share.popleft()
                yield from self.run(task, member) if isinstance(task, Timing) else [task]
                job.unfinished -= 1
                if not job.unfinished:
                    yield 0.0  # so that whoever waits for it looks again
            if empty == STEAL_PROBES and member != job.owner:
                return


def critical_path(it: Timing, cores: int) -> float:
    """The seconds from an instruction's start to its end."""
    team = _Team(cores)
    threads = [team.run(it, 0, is_caller=True), *map(team.serve, range(1, cores))]
    busy, waiting = [(0.0, 0)], list(range(1, cores))
    while True:
        now, member = heapq.heappop(busy)
        resumed, waiting = [member, *waiting], []
        for member in resumed:
            seconds = next(threads[member], math.inf)
            if seconds == math.inf:
                return now
            if seconds is None:
                waiting.append(member)
            else:
                heapq.heappush(busy, (now + seconds, member))
