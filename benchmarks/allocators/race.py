"""Races one loop of workloads.py on every allocator, and prints the tables."""

import ctypes.util
import functools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean, median, stdev

from tables import print_table

RIVALS = {"mimalloc": "mimalloc", "jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal"}
ALLOCATORS = ["default", *RIVALS, "arena"]
TURN_SECONDS, WARM_UP_ROUNDS = 0.02, 2
Results = dict[str, dict[str, float]]  # by allocator, then by quantity
Race = list[list[Results]]  # by launch, then by round


@functools.cache
def preload(allocator: str) -> str:
    """What a contestant preloads. glibc, behind NumPy's own allocator, is the default."""
    library = ctypes.util.find_library(RIVALS[allocator]) if allocator in RIVALS else ""
    if library is None:
        sys.exit(f"cannot find {allocator}; --help says how to install it")
    return library


def environment(allocator: str) -> dict[str, str]:
    return {**os.environ, "LD_PRELOAD": preload(allocator)}


@contextmanager
def start_worker(workload: str, allocator: str) -> Iterator[subprocess.Popen]:
    """It leads a process group, so that signals reach a DataLoader's workers too."""
    command = [sys.executable, "-m", "allocators.workloads", workload, allocator]
    with (
        tempfile.TemporaryDirectory() as scratch,  # killed processes leave their sockets behind
        subprocess.Popen(
            command,
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment(allocator) | {"TMPDIR": scratch},
            process_group=0,
        ) as worker,
    ):
        try:
            yield worker
        finally:
            os.killpg(worker.pid, signal.SIGKILL)


def give_turn(worker: subprocess.Popen) -> dict[str, float]:
    """A worker is stopped between turns, or its idle BLAS threads would spin through others'."""
    assert worker.stdin and worker.stdout
    os.killpg(worker.pid, signal.SIGCONT)
    worker.stdin.write(f"{TURN_SECONDS}\n".encode())
    worker.stdin.flush()
    answer = worker.stdout.readline()
    if not answer:
        sys.exit(f"{worker.args!r} failed")
    os.killpg(worker.pid, signal.SIGSTOP)
    return json.loads(answer)


def launch(workload: str, seconds: float, turns: int) -> list[Results]:
    """The allocators take short turns, so that a change in the machine's speed hits them alike."""
    with ExitStack() as stack:
        workers = {a: stack.enter_context(start_worker(workload, a)) for a in ALLOCATORS}
        for worker in [*workers.values()] * WARM_UP_ROUNDS:
            give_turn(worker)
        rounds: list[Results] = []
        deadline = time.monotonic() + seconds
        while len(rounds) < turns or time.monotonic() < deadline:
            order = random.sample(ALLOCATORS, len(ALLOCATORS))
            rounds.append({a: give_turn(workers[a]) for a in order})
    return rounds


def speedups(race: Race, allocator: str, over: str) -> list[float]:
    """One for each launch. Where its pages happen to lie can move a process by a few percent."""
    return [median(r[over]["seconds"] / r[allocator]["seconds"] for r in it) for it in race]


def speedup(race: Race, allocator: str, over: str = "default") -> float:
    return geometric_mean(speedups(race, allocator, over))


def typical(race: Race, allocator: str, quantity: str) -> float:
    return median(results[allocator][quantity] for rounds in race for results in rounds)


def row(name: str, race: Race) -> list[str]:
    def peak(allocator: str) -> str:
        return f"{median(rounds[-1][allocator]['peak'] for rounds in race) / 2**20:,.0f} MiB"

    best = min(RIVALS, key=lambda rival: speedup(race, "arena", rival))
    lead = f"{speedup(race, 'arena', best):.3f}x"
    if len(race) > 1:
        lead += f" ± {stdev(speedups(race, 'arena', best)) / len(race) ** 0.5:.3f}"
    return [
        name,
        f"{1000 * typical(race, 'default', 'seconds'):.2f} ms, {peak('default')}",
        *(f"{speedup(race, a):.2f}x, {peak(a)}" for a in ALLOCATORS[1:]),
        lead,
        " / ".join(f"{typical(race, a, 'faults'):,.0f}" for a in ("default", "arena")),
        f"{typical(race, 'arena', 'footprint'):.2f}",
    ]


def print_races(library: str, races: dict[str, Race], means: dict[str, list[str]]) -> None:
    """`means` names the groups of loops that get a geometric mean, if all of them were run."""
    rows = [row(name, race) for name, race in races.items()]
    for title, names in means.items():
        if set(names) <= set(races):
            values = [geometric_mean(speedup(races[n], a) for n in names) for a in ALLOCATORS[1:]]
            rows.append([f"geometric mean, {title}", "", *(f"{v:.2f}x" for v in values), *[""] * 3])
    header = ["loop", *ALLOCATORS, "arena over best rival", "faults a step, default / arena"]
    title = f"{library}: speed over the default allocator, and peak resident memory"
    print_table(title, [*header, "footprint"], rows)
