"""A compiled training step with each optimizer, beside the same step with the fused AdamW.

    python benchmarks/optimizers.py [--workload gpt-tiny] [--rounds 60]

The optimizers take turns within each round, so a slow spell of the machine falls on all alike. A
ratio is the median over the rounds of that round's ratio.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from steps.on_pinarena import make_graph
from steps.workloads import WORKLOADS
from tables import print_table

import graph
from graph import Parameter, ops, optim

LR = 1e-4
TURN_SECONDS = 0.02


class Lion(optim.Optimizer):
    def __init__(self, params: Any, lr: float = 1e-4, beta: float = 0.9, **common: Any) -> None:
        super().__init__(params, defaults={"lr": lr, "beta": beta}, **common)

    def init_state(self, p: Parameter) -> dict[str, np.ndarray]:
        return {"m": np.zeros(p.shape, p.dtype)}

    def update(self, p: Any, grad: Any, state: Any, hyper: Any) -> Any:
        m = hyper["beta"] * state["m"] + (1 - hyper["beta"]) * grad
        return p - hyper["lr"] * ops.sign(m), {"m": m}


def muon_and_adamw(params: list[Parameter], lr: float) -> list[optim.Optimizer]:
    matrices, others = ([p for p in params if (len(p.shape) == 2) == it] for it in (True, False))
    return [optim.Muon(matrices, lr), optim.AdamW(others, lr)]


OPTIMIZERS: dict[str, Callable[[list[Parameter], float], Any]] = {
    "AdamW (fused)": optim.AdamW,
    "a user's Lion": Lion,
    "Adam": optim.Adam,
    "RMSprop": optim.RMSprop,
    "Adagrad": optim.Adagrad,
    "Muon, and AdamW for the rest": muon_and_adamw,
}


def seconds_per_call(step: graph.Step, batches: list[Any], calls: int) -> float:
    step(*batches[-1])  # brings its weights back into the cache
    start = time.perf_counter()
    for call in range(calls):
        step(*batches[call % len(batches)])
    return (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    trains = [name for name, workload in WORKLOADS.items() if workload.trains]
    parser.add_argument("--workload", choices=trains, default="gpt-tiny")
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()

    workload, rng = WORKLOADS[args.workload], np.random.default_rng(0)
    weights, batches = workload.weights(), workload.batches()
    steps, first_calls = [], []
    for make in OPTIMIZERS.values():
        g = make_graph(workload, weights)
        start = time.perf_counter()
        steps.append(g.compile(make(g.parameters(), LR)))
        steps[-1](*batches[0])
        first_calls.append(time.perf_counter() - start)

    calls = max(1, round(TURN_SECONDS / seconds_per_call(steps[0], batches, 5)))
    seconds = np.zeros((args.rounds, len(steps)))
    for times in seconds:
        for turn in rng.permutation(len(steps)):
            times[turn] = seconds_per_call(steps[turn], batches, calls)

    rows = []
    for name, step, times, first in zip(OPTIMIZERS, steps, seconds.T, first_calls):
        updates = [
            row for row in step.profile(*batches[0], repeat=30).rows if row.phase == "update"
        ]
        rows.append(
            [
                name,
                f"{np.median(times) * 1e3:.3f}",
                f"{np.median(times / seconds[:, 0]):.3f}",
                f"{sum(row.seconds for row in updates) * 1e3:.3f}",
                str(len(updates)),
                f"{step.plan.peak_bytes / 2**20:.2f}",
                f"{first * 1e3:.0f}",
            ]
        )
    header = "optimizer, step ms, to AdamW, update ms, its launches, peak MiB, first call ms"
    title = f"{args.workload}, compiled, on {graph.get_num_threads()} threads"
    print_table(title, header.split(", "), rows)


if __name__ == "__main__":
    main()
