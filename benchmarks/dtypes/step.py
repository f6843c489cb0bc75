"""A whole training step of train_step.py, with the weights in each side's dtype.

Our AdamW keeps float32 masters and moments. PyTorch's keeps only bfloat16, which is less work.
"""

import argparse

from steps import race
from steps.report import duration, mib, verdict
from steps.workers import Trial
from tables import print_table

from dtypes.sides import BASELINE, OURS, sides, started
from graph.engines.dtypes import named

TARGET_TIME, TARGET_MEMORY = 1.1, 0.7
# A loss in bfloat16 is rounded by up to 2**-8 of itself, and PyTorch's updates are rounded too.
ROUNDING = 2**-6


class TypedTrial(Trial):
    def __init__(self, workload: str, side: str, folder: None) -> None:
        framework, dtype = side.split()
        super().__init__(workload, framework, None)
        self.weights = {name: array.astype(named(dtype)) for name, array in self.weights.items()}


def run(args: argparse.Namespace) -> None:
    with started(sides(args, compiles=True), TypedTrial, args.workload) as workers:
        results = race.run(args.workload, workers, args.rounds, rounding=ROUNDING)
    baseline, rows = results[BASELINE], []
    for name, it in results.items():
        most_time, most_memory = (TARGET_TIME, TARGET_MEMORY) if name == OURS else (None, None)
        row = [name, f"{duration(it.seconds)} ± {it.spread:.0%}"]
        row += verdict(race.median_ratio(it.rounds, baseline.rounds), most_time, "x", False)
        if peak := it.memory.get("peak"):  # torch.compile gives no account of its own
            row += mib(peak), *verdict(peak / baseline.memory["peak"], most_memory, "x", False)
        rows.append(row if peak else [*row, "", "", ""])
    over = "over our float32", "target"
    print_table(
        f"One step of {args.workload}. The MiB are those of our plan, or of PyTorch's profiler",
        ["", "time", *over, "MiB", *over],
        rows,
    )
