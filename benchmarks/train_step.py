"""One whole float32 training step (forward, backward, AdamW) on all cores, beside PyTorch and JAX.

Prints Markdown tables, and fails if the frameworks do not reach the same loss. A full run also
draws docs/images/train_step.svg. It needs Linux and the `bench` extra. To time one case quickly:

    python benchmarks/train_step.py --only gpt-tiny --frameworks pinarena

With `--against COMMIT`, that commit is built once under build/commits/ and joins the contenders.
With `--engine cuda` it runs on the GPU, beside a CUDA build of PyTorch, eager and in a CUDA graph,
each with TF32 off and on, and writes profiles to reports/. Its case `pool` is the arena beside
CuPy's pool.
"""

import argparse
import os
import sys
import tempfile
from itertools import chain
from pathlib import Path

from machine import describe_machine, unwind_on_sigterm
from steps.commits import ROOT, build_commit, write_bytecode
from steps.race import TURN_SECONDS, first_steps, race
from steps.report import has_one_step, mib, print_beside_older, print_races
from steps.workers import FRAMEWORKS, OLDER
from steps.workloads import WORKLOADS
from tables import print_table

# Every worker imports this file again, and some must take `graph` from an older commit. So nothing
# above may import it.

CHART = ROOT / "docs/images/train_step.svg"
CASES = {
    "native": [*WORKLOADS, "planning", "shapes"],
    "cuda": [*filter(has_one_step, WORKLOADS), "pool"],
}


def print_scaling(cases: list[str]) -> None:
    from steps.scaling import memory_over_shapes, planning_seconds

    if "shapes" in cases:
        marks = (100, 200, 300, 400, 500)
        sizes = memory_over_shapes(marks)
        print_table(
            "One compiled gpt-tiny step, called with ever new shapes",
            ["shapes so far", *map(str, marks)],
            [["process, MiB", *map(mib, sizes)]],
        )
    if "planning" in cases:
        times = {nodes: planning_seconds(nodes) for nodes in (1_000, 10_000)}
        print_table(
            "From `compile` to the end of the first step of a deep network",
            ["nodes", "seconds", "µs a node"],
            [[f"{n:,}", f"{t:.2f}", f"{t / n * 1e6:.0f}"] for n, t in times.items()],
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    choices = [name for name in FRAMEWORKS if name not in OLDER.values()]
    add = parser.add_argument
    add("--only", nargs="+", choices=dict.fromkeys(chain(*CASES.values())))
    add("--engine", choices=CASES, default="native")
    add("--frameworks", nargs="+", choices=choices, help="default: the engine's")
    add("--against", metavar="COMMIT", help="also run the pinarena contenders of this commit")
    add("--rounds", type=int, default=20)
    add("--turn", type=float, default=TURN_SECONDS, help="seconds for a contender in each round")
    add("--starts", type=int, default=5, help="first steps to time beside the older commit's")
    add("--chart", type=Path, help="where to draw the chart, for a partial run too")
    args = parser.parse_args()
    for name in ("rounds", "starts"):
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if not 0 < args.turn <= 60:
        parser.error("--turn must be more than 0 and at most 60 seconds")
    cases = CASES[args.engine]
    args.only = args.only or cases
    if not set(args.only) <= set(cases):
        parser.error(f"the cases of --engine {args.engine} are {', '.join(cases)}")
    known = [name for name in choices if FRAMEWORKS[name].engine == args.engine]
    if not set(args.frameworks or known) <= set(known):
        parser.error(f"the frameworks of --engine {args.engine} are {', '.join(known)}")
    args.frameworks = [name for name in known if name in (args.frameworks or known)]
    if args.against and not OLDER.keys() & args.frameworks:
        parser.error(f"--against needs {' or '.join(OLDER)} among the frameworks")
    if set(args.only) == set(cases) and args.frameworks == known:
        args.chart = args.chart or CHART
    return args


def run_on_cpu(args: argparse.Namespace) -> None:
    from fma_peak import fma_peak

    import graph

    commit = build_commit(args.against) if args.against else None
    if commit:
        write_bytecode(ROOT, commit)
    pairs = [pair for pair in OLDER.items() if commit and pair[0] in args.frameworks]
    frameworks = [*args.frameworks, *(older for _, older in pairs)]
    machine, races, starts = describe_machine(frameworks), {}, {}
    print(machine, flush=True)
    with tempfile.TemporaryDirectory() as cache:
        # No earlier run may lend torch.compile its kernels, unless the caller names a cache.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiets PyTorch's profiler
        for name in (name for name in WORKLOADS if name in args.only):
            print(f"running {name}", file=sys.stderr)
            if results := race(name, frameworks, args.rounds, args.turn, commit):
                races[name] = results
            if commit and results.keys() & OLDER.values():
                starts[name] = first_steps(name, [*chain(*pairs)], args.starts, commit)
    if races:
        print_races(races, fma_peak(graph.get_num_threads()))
        print_beside_older(args.against, races, starts)
    if races and args.chart:
        from steps.chart import draw

        draw(races, machine, args.chart)
    print_scaling(args.only)


def main() -> None:
    args = parse_arguments()
    unwind_on_sigterm()
    if args.engine == "cuda":
        from steps import gpu

        gpu.run(args.only, args.frameworks, args.rounds, args.turn)
    else:
        run_on_cpu(args)


if __name__ == "__main__":
    main()
