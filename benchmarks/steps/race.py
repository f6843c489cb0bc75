"""Runs one workload in several frameworks, in interleaved rounds."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from steps.workers import PEERS, Trial, Worker
from steps.workloads import WORKLOADS

BURST_SECONDS = 0.15


@dataclass
class Result:
    first_step: float
    outputs: np.ndarray
    rounds: list[float] = field(default_factory=list)
    memory: dict[str, int] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return median(self.rounds)

    @property
    def spread(self) -> float:
        """Half the distance between the rounds' quartiles, as a share of the median."""
        low, high = np.quantile(self.rounds, [0.25, 0.75])
        return float(high - low) / 2 / self.seconds


Results = dict[str, Result]  # by framework


def best_peer(results: Results) -> float | None:
    return min((results[name].seconds for name in PEERS if name in results), default=None)


def check_agreement(workload: str, results: Results) -> None:
    """A time counts only if every framework did the same work."""
    (first, expected), *others = ((name, result.outputs) for name, result in results.items())
    tolerance = WORKLOADS[workload].tolerance
    if WORKLOADS[workload].trains and not expected[-1] < (1 - 10 * tolerance) * expected[0]:
        raise SystemExit(f"{workload}: the loss of {first} does not fall: {expected}")
    for name, outputs in others:
        if not np.allclose(outputs, expected, rtol=tolerance, atol=1e-5):
            raise SystemExit(f"{workload}: {name} gives {outputs}, but {first} gives {expected}")


def race(workload: str, frameworks: Sequence[str], rounds: int) -> Results:
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(closing(Worker(workload, name))) for name in frameworks
        }
        for worker in workers.values():
            worker.wait()
        return run(workload, workers, rounds)


def run(workload: str, workers: Mapping[str, Worker], rounds: int) -> Results:
    results = {name: Result(*worker.ask(Trial.start)) for name, worker in workers.items()}
    check_agreement(workload, results)
    steps = {name: w.ask(Trial.steps_for, BURST_SECONDS) for name, w in workers.items()}
    for _ in range(rounds):
        for name, worker in workers.items():
            results[name].rounds.append(worker.ask(Trial.burst, steps[name]))
    for name, worker in workers.items():
        results[name].memory = worker.ask(Trial.memory)
    return results
