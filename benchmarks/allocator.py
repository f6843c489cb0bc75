"""The arena beside glibc's malloc and preloaded mimalloc, jemalloc and tcmalloc.

Prints Markdown tables. On Debian: apt install libmimalloc2.0 libjemalloc2 libtcmalloc-minimal4
"""

import argparse
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from allocators.race import ALLOCATORS, Race, Results, environment, launch, print_races
from allocators.trace import record
from allocators.workloads import LOOPS, NUMPY_WORKLOADS, TORCH_WORKLOADS, Model, make_batch
from tables import print_table

from arena import Arena, format_size

HERE = Path(__file__).resolve().parent
LOOP_NAMES = [f"{batch}x{width}" for batch, width in LOOPS]


def run(command: Sequence[object], allocator: str) -> str:
    return subprocess.check_output(list(map(str, command)), env=environment(allocator), text=True)


def races(loops: Iterable[str], options: argparse.Namespace) -> dict[str, Race]:
    seconds = options.seconds / options.launches
    return {
        name: [launch(name, seconds, options.turns) for _ in range(options.launches)]
        for name in loops
        if name in options.loops
    }


def numpy_section(options: argparse.Namespace) -> None:
    means = {"three larger loops": LOOP_NAMES[1:], "all": list(NUMPY_WORKLOADS)}
    print_races("NumPy", races(NUMPY_WORKLOADS, options), means)


def torch_section(options: argparse.Namespace) -> None:
    print_races("PyTorch", races(TORCH_WORKLOADS, options), {})


def replay(program: Path, batch: int, width: int, rounds: int) -> Results:
    x, target = make_batch(batch, width)
    trace = program.with_name("trace")
    trace.write_bytes(record(lambda: Model(width).train_step(x, target)).tobytes())
    results: Results = {allocator: {} for allocator in ALLOCATORS}
    for allocator in list(results) * rounds:
        best = results[allocator]
        output = run([program, "arena" if allocator == "arena" else "malloc", trace], allocator)
        for name, value in map(str.split, output.splitlines()):
            best[name] = min(float(value), best.get(name, float("inf")))
    return results


def c_section(options: argparse.Namespace) -> None:
    core = HERE.parent / "csrc/arena"
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "replay")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        sources = [HERE / "allocators/replay.c", *core.glob("*.c")]
        flags = ["-O3", "-pthread", f"-I{core / 'include'}", "-lm"]
        run([*compiler, *sources, *flags, "-o", program], "default")
        replays = [replay(program, *loop, options.rounds) for loop in LOOPS]

    def row(title: str, allocator: str, quantity: str) -> list[str]:
        values = [results[allocator][quantity] for results in replays]
        return [title, *(f"{value:.1f}" for value in (*values, geometric_mean(values)))]

    names = {a: "glibc" if a == "default" else a for a in ALLOCATORS}
    rows = [row(f"{name}: alloc and free", a, "pair") for a, name in names.items()]
    rows.append(row("arena: alloc and free, among a million live blocks", "arena", "crowded"))
    rows.append(row("arena: alloc, with one reset", "arena", "alloc_and_reset"))
    rows += [row(f"arena: {call}", "arena", call) for call in ("pin", "unpin", "reset")]
    rows += [row(f"{name}: alloc and free, 4 threads", a, "threads") for a, name in names.items()]
    print_table("C: nanoseconds a block", ["", *LOOP_NAMES, "geometric mean"], rows)


def drift(resets: bool, steps: int) -> list[str]:
    """The high water while a small model trains on batches of random size."""
    rng = np.random.default_rng(0)
    x, target = make_batch(256, 16)
    arena, marks = Arena(), []
    with arena.use():
        model = Model(16)
        for step, batch in enumerate(rng.integers(1, len(x), steps).tolist(), start=1):
            model.train_step(arena.array(x[:batch]) if resets else x[:batch], target[:batch])
            if resets:
                arena.reset()
            if step in (steps // 10, steps // 2, steps):
                marks.append(format_size(arena.stats().high_water))
    stats = arena.stats()
    title = "inputs in step blocks, a reset each step" if resets else "no resets"
    return [title, *marks, f"{stats.high_water / stats.live_high_water:.2f}"]


def footprint_section(options: argparse.Namespace) -> None:
    steps = options.steps
    header = ["", *(f"step {n:,}" for n in (steps // 10, steps // 2, steps)), "footprint"]
    print_table("High water under varying shapes", header, [drift(r, steps) for r in (False, True)])


SECTIONS = {
    "numpy": numpy_section,
    "c": c_section,
    "footprint": footprint_section,
    "torch": torch_section,
}


def main() -> None:
    loops = [*NUMPY_WORKLOADS, *TORCH_WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--loops", nargs="+", choices=loops, default=loops)
    parser.add_argument("--seconds", type=float, default=5, help="of timing for each loop")
    parser.add_argument("--launches", type=int, default=1, help="fresh processes for each loop")
    parser.add_argument("--turns", type=int, default=5, help="the fewest that a process is timed")
    parser.add_argument("--rounds", type=int, default=2, help="of the C section")
    parser.add_argument("--steps", type=int, default=10_000, help="of the footprint section")
    options = parser.parse_args()
    if min(options.launches, options.turns, options.rounds) < 1 or options.steps < 10:
        parser.error("--launches, --turns and --rounds must be at least 1, and --steps 10")
    for section in options.only:
        SECTIONS[section](options)


if __name__ == "__main__":
    main()
