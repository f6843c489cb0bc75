"""The arena beside glibc's malloc and preloaded mimalloc, jemalloc and tcmalloc.

Prints Markdown tables. On Debian: apt install libmimalloc2.0 libjemalloc2 libtcmalloc-minimal4
"""

import argparse
import ctypes.util
import functools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
from allocator_trace import record
from allocator_workloads import LOOPS, Model, make_batch
from tables import print_table

from arena import Arena, format_size

HERE = Path(__file__).resolve().parent
RIVALS = {"mimalloc": "mimalloc", "jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal"}
LOOP_NAMES = [f"{batch}x{width}" for batch, width in LOOPS]
TURN_SECONDS, MIN_ROUNDS = 0.02, 5
Results = dict[str, dict[str, float]]  # by allocator, then by quantity


@functools.cache
def preloads() -> dict[str, str]:
    """What each contestant preloads. glibc, behind NumPy's own allocator, is the default."""
    found = {name: ctypes.util.find_library(library) or "" for name, library in RIVALS.items()}
    missing = [name for name, library in found.items() if not library]
    if missing:
        sys.exit(f"cannot find {', '.join(missing)}.\n{__doc__}")
    return {"default": "", **found, "arena": ""}


def environment(allocator: str) -> dict[str, str]:
    return {**os.environ, "LD_PRELOAD": preloads()[allocator]}


def run(command: Sequence[object], allocator: str) -> str:
    return subprocess.check_output(list(map(str, command)), env=environment(allocator), text=True)


@contextmanager
def start_worker(workload: str, allocator: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, str(HERE / "allocator_workloads.py"), workload, allocator]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment(allocator)) as worker:
        try:
            yield worker
        finally:
            worker.kill()


def give_turn(worker: subprocess.Popen) -> dict[str, float]:
    """A worker is stopped between turns, or its idle BLAS threads would spin through others'."""
    assert worker.stdin and worker.stdout
    worker.send_signal(signal.SIGCONT)
    worker.stdin.write(f"{TURN_SECONDS}\n".encode())
    worker.stdin.flush()
    answer = worker.stdout.readline()
    if not answer:
        sys.exit(f"{worker.args!r} failed")
    worker.send_signal(signal.SIGSTOP)
    return json.loads(answer)


def race(workload: str, allocators: Sequence[str], seconds: float) -> Results:
    """The allocators take short turns, so that a change in the machine's speed hits them alike."""
    rounds: list[Results] = []
    with ExitStack() as stack:
        workers = {a: stack.enter_context(start_worker(workload, a)) for a in allocators}
        for worker in workers.values():
            give_turn(worker)  # to warm up
        deadline = time.monotonic() + seconds
        while len(rounds) < MIN_ROUNDS or time.monotonic() < deadline:
            rounds.append({a: give_turn(worker) for a, worker in workers.items()})
    for turns in rounds:
        for turn in turns.values():
            turn["speedup"] = turns["default"]["seconds"] / turn["seconds"]
    return {
        a: {quantity: median(turns[a][quantity] for turns in rounds) for quantity in rounds[0][a]}
        for a in allocators
    }


def race_row(name: str, results: Results) -> list[str]:
    default, arena = results["default"], results["arena"]
    return [
        name,
        f"{1000 * default['seconds']:.2f}",
        *(f"{results[allocator]['speedup']:.2f}x" for allocator in list(results)[1:]),
        f"{default['faults']:,.0f} / {arena['faults']:,.0f}",
        f"{arena['footprint']:.2f}",
    ]


def race_header(allocators: Sequence[str]) -> list[str]:
    return ["loop", "default, ms", *allocators[1:], "faults a step, default / arena", "footprint"]


def numpy_section(options: argparse.Namespace) -> None:
    allocators = list(preloads())
    races = {name: race(name, allocators, options.seconds) for name in options.loops}
    rows = [race_row(name, results) for name, results in races.items()]
    for title, names in (("three larger loops", LOOP_NAMES[1:]), ("all", list(races))):
        if set(names) <= set(races):
            means = [geometric_mean(races[n][a]["speedup"] for n in names) for a in allocators[1:]]
            rows.append([f"geometric mean, {title}", "", *(f"{m:.2f}x" for m in means), "", ""])
    print_table("NumPy: speed over the default allocator", race_header(allocators), rows)


def torch_section(options: argparse.Namespace) -> None:
    allocators = ["default", "tcmalloc", "arena"]
    row = race_row("GPT step", race("torch", allocators, options.seconds))
    print_table("PyTorch: speed over the default allocator", race_header(allocators), [row])


def replay(program: Path, batch: int, width: int, rounds: int) -> Results:
    x, target = make_batch(batch, width)
    trace = program.with_name("trace")
    trace.write_bytes(record(lambda: Model(width).train_step(x, target)).tobytes())
    results: Results = {allocator: {} for allocator in preloads()}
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
        sources = [HERE / "allocator_replay.c", *core.glob("*.c")]
        flags = ["-O3", "-pthread", f"-I{core / 'include'}", "-lm"]
        run([*compiler, *sources, *flags, "-o", program], "default")
        replays = [replay(program, *loop, options.rounds) for loop in LOOPS]

    def row(title: str, allocator: str, quantity: str) -> list[str]:
        values = [results[allocator][quantity] for results in replays]
        return [title, *(f"{value:.1f}" for value in (*values, geometric_mean(values)))]

    names = {a: "glibc" if a == "default" else a for a in preloads()}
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
    loops = [*LOOP_NAMES, "chain", "tiny"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--loops", nargs="+", choices=loops, default=loops, help="NumPy loops")
    parser.add_argument("--seconds", type=float, default=5, help="of timing for each loop")
    parser.add_argument("--rounds", type=int, default=2, help="of the C section")
    parser.add_argument("--steps", type=int, default=10_000, help="of the footprint section")
    options = parser.parse_args()
    if options.rounds < 1 or options.steps < 10:
        parser.error("--rounds must be at least 1, and --steps at least 10")
    for section in options.only:
        SECTIONS[section](options)


if __name__ == "__main__":
    main()
