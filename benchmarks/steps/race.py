"""Runs one workload in several frameworks, which take short turns.

A core's speed can drift by half within seconds. So two contenders are compared round by round, and
their ratio is the median of the rounds' ratios.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np

from steps.workers import (
    CHECKED_STEPS,
    FIXED_SHAPES,
    FRAMEWORKS,
    OLDER,
    PEERS,
    Failure,
    Trial,
    Worker,
)
from steps.workloads import WORKLOADS, ChangingShapes

TURN_SECONDS = 0.15
TF32_ROUNDING = 2e-2
"""The same code is held to the workload's own tolerance where it runs with TF32 off."""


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


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return median(a / b for a, b in zip(above, below, strict=True))


def speed_up(ours: Result, theirs: Result) -> float:
    return median_ratio(theirs.rounds, ours.rounds)


def over_best_peer(ours: Result, results: Results) -> float | None:
    return min((speed_up(ours, results[name]) for name in PEERS if name in results), default=None)


def rotated(names: Sequence[str], by: int) -> list[str]:
    """The order of a round, so that each contender takes each place equally often."""
    by %= len(names)
    return [*names[by:], *names[:by]]


def take_turns(results: Results, rounds: int, turn: Callable[[str], float]) -> None:
    for index in range(rounds):
        for name in rotated(list(results), index):
            results[name].rounds.append(turn(name))


def check_agreement(workload: str, results: Results, rounding: float) -> None:
    """A time counts only if every framework did the same work. `rounding` is how much further they
    may differ, relatively, because some are not in float32."""
    (first, expected), *others = ((name, result.outputs) for name, result in results.items())
    tolerance = WORKLOADS[workload].tolerance
    start, end = expected[0], expected[CHECKED_STEPS - 1]
    if WORKLOADS[workload].trains and not end < (1 - 10 * tolerance) * start:
        raise Failure(f"{workload}: the loss of {first} does not fall: {expected}")
    for name, outputs in others:
        tf32 = any(FRAMEWORKS[it].tf32 for it in (first, name) if it in FRAMEWORKS)
        rtol = tolerance + rounding + TF32_ROUNDING * tf32
        if not np.allclose(outputs, expected, rtol=rtol, atol=1e-5):
            raise Failure(f"{workload}: {name} gives {outputs}, but {first} gives {expected}")


def _worker(workload: str, framework: str, commit: Path | None) -> closing[Worker]:
    return closing(Worker(workload, framework, commit if framework in OLDER.values() else None))


@contextmanager
def ready_workers(
    workload: str, frameworks: Sequence[str], commit: Path | None = None
) -> Iterator[dict[str, Worker]]:
    """They start side by side, and have done their imports."""
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(_worker(workload, name, commit)) for name in frameworks
        }
        for worker in workers.values():
            worker.wait()
        yield workers


def race(
    workload: str,
    frameworks: Sequence[str],
    rounds: int,
    turn_seconds: float = TURN_SECONDS,
    commit: Path | None = None,
) -> Results:
    if isinstance(WORKLOADS[workload], ChangingShapes):
        frameworks = [name for name in frameworks if name not in FIXED_SHAPES]
    if not frameworks:
        return {}
    with ready_workers(workload, frameworks, commit) as workers:
        able = {name: worker for name, worker in workers.items() if worker.ask(Trial.can_run)}
        return run(workload, able, rounds, turn_seconds)


def run(
    workload: str,
    workers: Mapping[str, Worker],
    rounds: int,
    turn_seconds: float = TURN_SECONDS,
    rounding: float = 0,
) -> Results:
    results = {name: Result(*worker.ask(Trial.start)) for name, worker in workers.items()}
    if isinstance(WORKLOADS[workload], ChangingShapes):
        for name, it in results.items():
            it.outputs = np.append(it.outputs, workers[name].ask(Trial.results, CHECKED_STEPS))
    check_agreement(workload, results, rounding)
    steps = {name: w.ask(Trial.steps_for, turn_seconds, rounds) for name, w in workers.items()}
    take_turns(results, rounds, lambda name: workers[name].ask(Trial.turn, steps[name]))
    for name, worker in workers.items():
        results[name].memory = worker.ask(Trial.memory)
    return results


def first_steps(
    workload: str, frameworks: Sequence[str], starts: int, commit: Path
) -> dict[str, list[float]]:
    """The seconds to the end of the first step. It happens once in a process, so each round starts
    new ones."""
    seconds: dict[str, list[float]] = {name: [] for name in frameworks}
    for index in range(starts):
        with ready_workers(workload, rotated(frameworks, index), commit) as workers:
            for name, worker in workers.items():
                seconds[name].append(worker.ask(Trial.start)[0])
    return seconds
