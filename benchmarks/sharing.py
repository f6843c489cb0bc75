"""What threads cost where they cannot help: in a small step, beside a process that only spins, and
beside a second process that also wants every core. It fails if a ratio falls below its floor."""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Sequence
from functools import cache
from multiprocessing.connection import Connection

from steps.on_pinarena import build
from steps.workloads import WORKLOADS, Contender
from tables import print_table

import graph

SMALL = "rollout", "mlp-small", "mlp-odd", "pinn", "lstm"
SHARED = "mlp-odd", "gpt-tiny", "lstm", "gpt-mid"
SPIN = "spin"

Work = tuple[str, int]
"""A workload, or SPIN, and its threads."""


@cache
def contender(name: str, threads: int) -> Contender:
    return build(WORKLOADS[name], WORKLOADS[name].weights(), compiled=True)


def work_on_request(pipe: Connection) -> None:
    """Answers each (work, seconds) with the steps a second that it made."""
    for (name, threads), seconds in iter(pipe.recv, None):
        if threads != graph.get_num_threads():
            graph.set_num_threads(threads)
        step = (lambda: None) if name == SPIN else contender(name, threads).step
        batch = () if name == SPIN else WORKLOADS[name].batches()[0]
        step(*batch)
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            step(*batch)
            steps += 1
        pipe.send(0 if name == SPIN else steps / elapsed)


class Processes:
    def __init__(self, seconds: float, turns: int) -> None:
        self._seconds, self._turns = seconds, turns
        context, self._pipes = multiprocessing.get_context("spawn"), []
        for _ in range(2):
            ours, theirs = context.Pipe()
            context.Process(target=work_on_request, args=(theirs,), daemon=True).start()
            theirs.close()
            self._pipes.append(ours)

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)

    def rate(self, works: Sequence[Work]) -> float:
        """The steps a second, in all, of one process for each work."""
        for pipe, work in zip(self._pipes, works):
            pipe.send((work, self._seconds))
        return sum(pipe.recv() for pipe in self._pipes[: len(works)])

    def compare(self, base: Sequence[Work], other: Sequence[Work]) -> tuple[float, float, float]:
        """Both rates and their ratio, in alternating turns. The first turn makes the plans."""
        turns = [(self.rate(base), self.rate(other)) for _ in range(self._turns + 1)][1:]
        first, second = map(statistics.median, zip(*turns))
        return first, second, statistics.median(b / a for a, b in turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["small", "busy", "twice"])
    parser.add_argument("--seconds", type=float, default=0.3, help="for each turn")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    processes, n, failed = Processes(args.seconds, args.turns), graph.get_num_threads(), []
    fewer = max(n - 1, 1)
    parts = {
        "small": ("1 thread", "2 threads", 0.95, {w: ([(w, 1)], [(w, 2)]) for w in SMALL}),
        "busy": (
            f"{fewer} of {n} cores, beside a busy process",
            f"all {n}, beside it",
            0.9,
            {w: ([(w, fewer), (SPIN, 1)], [(w, n), (SPIN, 1)]) for w in SHARED},
        ),
        "twice": ("one process", "two, in all", 0.8, {w: ([(w, n)], [(w, n)] * 2) for w in SHARED}),
    }
    for part in args.parts:
        base, other, floor, races = parts[part]
        results = {name: processes.compare(*works) for name, works in races.items()}
        rows = [[name, f"{a:.0f}", f"{b:.0f}", f"{r:.2f}"] for name, (a, b, r) in results.items()]
        print_table("Steps a second", ["", base, other, "ratio"], rows)
        failed += [f"{name} ({part})" for name, (*_, ratio) in results.items() if ratio < floor]
    processes.close()
    if failed:
        sys.exit(f"below the floor: {', '.join(failed)}")


if __name__ == "__main__":
    main()
