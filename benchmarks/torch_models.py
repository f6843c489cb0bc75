"""A whole step with AdamW on unchanged PyTorch models: `compile_step` and the backend, beside eager
PyTorch and Inductor.

The peers have the fused optimizer, images with their channels last and no checks in distributions,
and return only the loss. Inductor compiles the model and its loss together, for fixed shapes, from
an empty cache. It prints Markdown tables, and fails if the contenders do not reach the same loss.
It needs Linux, `transformers` and `stable-baselines3`. To time one model, and quickly again:

    python benchmarks/torch_models.py --only bert --inductor-cache build/inductor
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from machine import describe_machine, unwind_on_sigterm
from steps.race import TURN_SECONDS, Result, Results, take_turns
from steps.workers import Worker
from unchanged import CONTENDERS
from unchanged.models import CASES
from unchanged.report import check_agreement, print_races
from unchanged.trial import Trial


def race(case: str, contenders: list[str], rounds: int, inductor_cache: Path) -> Results:
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                closing(Worker(case, name, inductor_cache, Trial, "forkserver"))
            )
            for name in contenders
        }
        for worker in workers.values():
            worker.wait()
        results = {name: Result(*worker.ask(Trial.start)) for name, worker in workers.items()}
        check_agreement(case, results)
        steps = {name: w.ask(Trial.steps_for, TURN_SECONDS) for name, w in workers.items()}
        take_turns(results, rounds, lambda name: workers[name].ask(Trial.turn, steps[name]))
        for name, worker in workers.items():
            results[name].memory = worker.ask(Trial.memory)
        return results


def has_kernels(inductor_cache: Path) -> bool:
    return any(inductor_cache.rglob("*.so"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=CASES)
    add("--contenders", nargs="+", choices=CONTENDERS, help="default: the backend only if small")
    add("--rounds", type=int, help="default: 12 for a small model, and 6 for a published one")
    add("--inductor-cache", type=Path, help="a folder in which to keep what Inductor compiles")
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    unwind_on_sigterm()
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # the fork server starts without it
    multiprocessing.set_forkserver_preload([Trial.__module__])
    print(describe_machine(["torch", "transformers"]), flush=True)
    races, not_cold = {}, {}
    with tempfile.TemporaryDirectory() as empty:
        for case in (case for case in CASES if case in args.only):
            print(f"running {case}", file=sys.stderr)
            small, cache = CASES[case].small, (args.inductor_cache or Path(empty)).resolve() / case
            was_warm = has_kernels(cache)
            chosen = args.contenders or [name for name in CONTENDERS if small or name != "backend"]
            contenders = [name for name in CONTENDERS if name in chosen]
            races[case] = race(case, contenders, args.rounds or (12 if small else 6), cache)
            if was_warm or not has_kernels(cache):  # torch.compile leaves nn.LSTM to eager mode
                not_cold[case] = "its cache was warm" if was_warm else "it compiled nothing"
    print_races(races, not_cold)


if __name__ == "__main__":
    main()
