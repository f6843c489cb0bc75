"""One whole float32 training step (forward, backward, AdamW) on all cores, beside PyTorch and JAX.

Prints Markdown tables, and fails if the frameworks do not reach the same loss. A full run also
draws docs/images/train_step.svg. It needs Linux and the `bench` extra. To time one case quickly:

    python benchmarks/train_step.py --only gpt-tiny --frameworks pinarena

With `--engine cuda` it runs on the GPU, beside a CUDA build of PyTorch and beside CuPy's pool.
"""

import argparse
import os
import platform
import re
import signal
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from fma_peak import fma_peak
from steps import gpu
from steps.race import race
from steps.report import mib, print_races
from steps.workers import FRAMEWORKS
from steps.workloads import WORKLOADS
from tables import print_table

import graph

CHART = Path(__file__).resolve().parents[1] / "docs/images/train_step.svg"
CASES = [*WORKLOADS, "planning", "shapes"]


def describe_machine(frameworks: list[str]) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [models[0] if models else platform.machine(), f"{graph.get_num_threads()} threads"]
    packages = sorted({name.partition("-")[0] for name in frameworks} - {"pinarena"})
    return ", ".join(parts + [f"{package} {version(package)}" for package in packages])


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


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--engine", choices=("native", "cuda"), default="native")
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, help="default: the engine's")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, help="where to draw the chart, for a partial run too")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    known = [name for name, it in FRAMEWORKS.items() if it.engine == args.engine]
    if not set(args.frameworks or known) <= set(known):
        parser.error(f"the frameworks of --engine {args.engine} are {', '.join(known)}")
    frameworks = [name for name in known if name in (args.frameworks or known)]
    full = set(args.only) == set(CASES) and frameworks == known

    # Unwind when terminated, or the stopped workers would stay behind.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    if args.engine == "cuda":
        return gpu.run(args.only, frameworks, args.rounds)
    machine, races = describe_machine(frameworks), {}
    print(machine, flush=True)
    with tempfile.TemporaryDirectory() as cache:
        # No earlier run may lend torch.compile its kernels, unless the caller names a cache.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiets PyTorch's profiler
        for name in WORKLOADS:
            if name in args.only:
                print(f"running {name}", file=sys.stderr)
                races[name] = race(name, frameworks, args.rounds)
    if races:
        print_races(races, fma_peak(graph.get_num_threads()))
    if races and (full or args.chart):
        from steps.chart import draw

        draw(races, machine, args.chart or CHART)
    print_scaling(args.only)


if __name__ == "__main__":
    main()
