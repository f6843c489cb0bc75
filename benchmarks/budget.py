"""Memory against time for a gpt-mid step: `memory_budget` beside `torch.utils.checkpoint`.

Prints Markdown tables and draws docs/images/budget.svg. It fails if a budget changes one bit of the
loss. Memory is activations, gradients and scratch: our plan's peak, and the peak that PyTorch's
profiler sees. PyTorch checkpoints the attention and the MLP of its first few blocks, each apart.
"""

import argparse
import os
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from machine import describe_machine, unwind_on_sigterm
from steps import on_pinarena
from steps.models import Gpt, Weights
from steps.race import Results, run, speed_up
from steps.report import duration, mib, verdict
from steps.workers import Trial, Worker
from steps.workloads import WORKLOADS
from tables import print_table

from graph import BudgetError

CHART = Path(__file__).resolve().parents[1] / "docs/images/budget.svg"
WORKLOAD = "gpt-mid"
MODEL = cast(Gpt, WORKLOADS[WORKLOAD].model)
TARGET_TIMES = {32: 1.4, 14: None}
"""The budgets in MiB that must fit, each with the most time that it may cost."""
TARGET_PLANNING = 2


@dataclass(frozen=True)
class Checkpointed(Gpt):
    blocks: int

    def attention(self, f: Any, w: Weights, i: int, x: Any) -> Any:
        return self._segment(super().attention, f, w, i, x)

    def mlp(self, f: Any, w: Weights, i: int, x: Any) -> Any:
        return self._segment(super().mlp, f, w, i, x)

    def _segment(self, branch: Any, f: Any, w: Weights, i: int, x: Any) -> Any:
        from torch.utils.checkpoint import checkpoint

        bound = partial(branch, f, w, i)
        if i >= self.blocks:
            return bound(x)
        return checkpoint(bound, x, use_reentrant=False, preserve_rng_state=False)


def checkpoint_blocks(trial: Trial, blocks: int) -> None:
    trial.workload = replace(trial.workload, model=Checkpointed(*(*astuple(MODEL), blocks)))


def set_budget(trial: Trial, budget: int | None) -> None:
    build = partial(on_pinarena.build, memory_budget=budget)
    trial.module = cast(Any, SimpleNamespace(build=build))


def smallest_budget() -> int:
    """The least budget that fits, which the error for a smaller one states."""
    workload = WORKLOADS[WORKLOAD]
    contender = on_pinarena.build(workload, workload.weights(), True, memory_budget=1)
    try:
        contender.step(*workload.batches()[0])
    except BudgetError as error:
        return error.least_bytes
    raise SystemExit("a budget of one byte was accepted")


def measure(budgets: list[int], blocks: list[int], rounds: int) -> tuple[Results, Results]:
    ours: dict[str, int | None] = {"no budget": None} | {f"{mib(n)} MiB": n for n in budgets}
    theirs = {"no checkpoint": 0} | {f"{n} of {MODEL.layers} blocks": n for n in blocks}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(closing(Worker(WORKLOAD, framework)))
            for framework, names in (("pinarena", ours), ("torch", theirs))
            for name in names
        }
        for name, worker in workers.items():
            worker.wait()
            worker.ask(set_budget if name in ours else checkpoint_blocks, (ours | theirs)[name])
        results = run(WORKLOAD, workers, rounds)
    for name in ours:
        if results[name].outputs.tobytes() != results["no budget"].outputs.tobytes():
            raise SystemExit(f"a budget of {name} changed the loss")
    return {name: results[name] for name in ours}, {name: results[name] for name in theirs}


def report(ours: Results, theirs: Results) -> None:
    rows = []
    for side, results in (("pinarena", ours), ("PyTorch", theirs)):
        plain = next(iter(results.values()))
        for name, it in results.items():
            step = f"{duration(it.seconds)} ±{it.spread:.0%}"
            figures = mib(it.memory["peak"]), step, f"{speed_up(plain, it):.2f}x"
            rows.append([f"{side}, {name}", *figures, duration(it.first_step)])
    header = ["", "peak, MiB", "step", "over its own plain step", "first step"]
    print_table(f"Memory against time on {WORKLOAD}", header, rows)

    for budget, most in TARGET_TIMES.items():
        fitted = ours[f"{mib(budget << 20)} MiB"]
        memory = fitted.memory["peak"] / theirs["no checkpoint"].memory["peak"]
        slower, first = speed_up(ours["no budget"], fitted), fitted.first_step
        targets = [
            ["peak, over PyTorch's with no checkpoint", *verdict(memory, None, "x")],
            ["time, over ours with no budget", *verdict(slower, most, "x", False)],
            ["planning and the first step", *verdict(first, TARGET_PLANNING, " s", False)],
        ]
        print_table(f"With a budget of {budget} MiB", ["", "measured", "target"], targets)


def draw(ours: Results, theirs: Results, machine: str, path: Path) -> None:
    from steps.chart import COLORS, FAINT, INK, figure_at

    title = f"Memory against time for a {WORKLOAD} step (lower left is better)"
    with figure_at(path, (7.6, 4.4), title, machine) as figure:
        axes = figure.add_subplot()
        for label, color, results in (
            ("pinarena, memory_budget", COLORS["pinarena"], ours),
            ("PyTorch, torch.utils.checkpoint", FAINT, theirs),
        ):
            points = [(it.memory["peak"] / 2**20, it.seconds * 1e3) for it in results.values()]
            axes.plot(*zip(*points), "o-", color=color, label=label)
            names = list(results)
            for at, side in ((0, 1), (-1, -1)):
                place = {"ha": "left" if side > 0 else "right", "va": "center", "color": color}
                axes.annotate(
                    names[at], points[at], (8 * side, 0), textcoords="offset points", **place
                )
        axes.set_xlabel("peak of activations, gradients and scratch, MiB", color=INK)
        axes.set_ylabel("time for a step, ms", color=INK)
        axes.set(xlim=(0, 1.15 * axes.get_xlim()[1]), ylim=(0, 1.08 * axes.get_ylim()[1]))
        axes.grid(color="#e6e9ed")
        axes.tick_params(length=0, labelcolor=INK)
        axes.spines[:].set_visible(False)
        axes.legend(loc="lower right", frameon=False, labelcolor=INK)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--budgets", type=int, nargs="*", default=[40, 24, 18], help="MiB, beside the targets")
    add("--blocks", type=int, nargs="*", default=[1, 2, 3, 4], help="that PyTorch checkpoints")
    add("--rounds", type=int, default=9)
    add("--chart", type=Path, default=CHART)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    unwind_on_sigterm()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiets PyTorch's profiler
    print(machine := describe_machine(["torch"]), flush=True)
    least = smallest_budget()
    budgets = {least, *(n << 20 for n in args.budgets if n << 20 > least)}
    budgets |= {n << 20 for n in TARGET_TIMES}
    ours, theirs = measure(sorted(budgets, reverse=True), sorted(args.blocks), args.rounds)
    report(ours, theirs)
    draw(ours, theirs, machine, args.chart)


if __name__ == "__main__":
    main()
