"""The thread count and instruction set of the CPU kernels, for engines that choose none."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterable
from pathlib import Path

from graph.engines import _kernels
from graph.engines.errors import GraphError
from graph.engines.watch import Watched

watched = Watched()
"""It changes with either of them."""


def set_num_threads(n: int) -> None:
    """Sets the most threads that a kernel may use. No result depends on it."""
    global threads
    threads = check_thread_count(n, "set_num_threads")
    watched.changed()


def get_num_threads() -> int:
    return threads


def select_isa(name: str) -> None:
    _kernels.select_isa(check_isa(name))
    watched.changed()


def check_isa(name: str) -> str:
    if name not in _kernels.ISAS:
        raise GraphError(
            f"the instruction set {name!r} is not available: "
            f"this build can run {', '.join(_kernels.ISAS)} on this CPU"
        )
    return name


def check_thread_count(given: object, source: str) -> int:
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


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def cgroup_cpus(
    root: Path = Path("/sys/fs/cgroup"), groups: Path = Path("/proc/self/cgroup")
) -> float:
    """The tightest CPU quota on this process's control groups and their parents, in cores."""
    # Under cgroup v1, a mount is named for its controllers, in an order of its own.
    v1_mounts = [it for it in root.glob("*cpu*") if "cpu" in it.name.split(",")]
    folders = {root, *v1_mounts}
    for line in _read(groups).split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            for mount in v1_mounts if controllers else [root]:
                folders.update(mount / part for part in (group, *group.parents))
    quotas = [math.inf]
    for folder in folders:
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # v2 has the first alone
        words = [word for name in files for word in _read(folder / name).split()]
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def physical_cores(cpus: Iterable[int], root: Path = Path("/sys/devices/system/cpu")) -> int:
    """How many cores these CPUs lie on. Hardware threads of one core share its arithmetic units,
    so a second one adds little to a kernel. A CPU of unknown topology counts as a core."""
    return len({_read(root / f"cpu{n}/topology/thread_siblings_list") or n for n in cpus})


def _default_threads() -> int:
    if given := os.environ.get("PINARENA_NUM_THREADS"):
        return check_thread_count(given, "PINARENA_NUM_THREADS")
    known = hasattr(os, "sched_getaffinity")
    cores = physical_cores(os.sched_getaffinity(0) if known else range(os.cpu_count() or 1))
    return max(1, int(min(cores, cgroup_cpus(), _kernels.MAX_THREADS)))


threads = _default_threads()
if _forced := os.environ.get("PINARENA_ISA"):
    select_isa(_forced)
