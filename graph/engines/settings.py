"""The process-wide choices of the CPU kernels: thread count and instruction set."""

from __future__ import annotations

import math
import operator
import os
from pathlib import Path

from graph.engines import _kernels
from graph.engines.errors import GraphError

generation = object()
"""Replaced whenever anything that a compiled plan assumes may have changed, so that a step checks
all of it with one comparison."""


def changed() -> None:
    global generation
    generation = object()


def set_num_threads(n: int) -> None:
    """Sets the most threads that a kernel may use. No result depends on it."""
    global threads
    threads = _thread_count(n, "set_num_threads")
    changed()


def get_num_threads() -> int:
    return threads


def select_isa(name: str) -> None:
    if not _kernels.select_isa(name):
        raise GraphError(
            f"the instruction set {name!r} is not available: "
            f"this build can run {', '.join(_kernels.ISAS)} on this CPU"
        )
    changed()


def _thread_count(given: object, source: str) -> int:
    try:
        count = int(given) if isinstance(given, str) else operator.index(given)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        count = 0
    if not 1 <= count <= _kernels.MAX_THREADS:
        raise GraphError(
            f"{source}: threads must be a whole number from 1 to {_kernels.MAX_THREADS}, "
            f"not {given!r}"
        )
    return count


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def cgroup_cpus(
    root: Path = Path("/sys/fs/cgroup"), groups: Path = Path("/proc/self/cgroup")
) -> float:
    """The tightest CPU quota on this process's control groups and their parents, in cores."""
    folders = {root, root / "cpu"}
    for line in _words(groups):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders.update(root / controllers / part for part in (group, *group.parents))
    quotas = [math.inf]
    for folder in folders:
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def _default_threads() -> int:
    if given := os.environ.get("PINARENA_NUM_THREADS"):
        return _thread_count(given, "PINARENA_NUM_THREADS")
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(cpus or 1, cgroup_cpus(), _kernels.MAX_THREADS)))


threads = _default_threads()
if _forced := os.environ.get("PINARENA_ISA"):
    select_isa(_forced)
