"""What each diagnostic costs when it is on. Prints Markdown tables, and fails if `trace` or
`record` slows the GPT step by more than TARGET.

The variants take short turns, so that drift in the machine falls on all alike.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from tables import print_table

from arena import Arena
from graph import Builder, ops, optim

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gpt import GPT, Config
from numpy_loop import Model, make_batch

TARGET = 0.10
VARIANTS = ("off", "trace", "record", "trace + record", "poison", "check")
MAX_EVENTS = 50_000  # more than a turn makes: a dropped event costs less than a kept one

Run = Callable[[], object]


def gpt_step(arena: Arena, check: bool, compiled: bool) -> Run:
    b = Builder(arena, check=check)
    g = b.build(ops.cross_entropy(GPT(Config(vocabulary=96))(b.input("x")), b.input("y")))
    opt = optim.AdamW(g.parameters())
    x, y = np.random.default_rng(0).integers(0, 96, (2, 16, 64))
    step = g.compile(opt)

    def uncompiled() -> None:
        g.forward(x, y)
        g.backward()
        opt.step()
        opt.zero_grad()

    return (lambda: step(x, y)) if compiled else uncompiled


def numpy_step(arena: Arena, batch: int) -> Run:
    model, data = Model(64), make_batch(batch, 64)

    def step() -> None:
        with arena.use():
            model.train_step(*data)

    return step


def leases(arena: Arena) -> Run:
    def thousand() -> None:
        for _ in range(1000):
            arena.lease(256, "label")

    return thousand


WORKLOADS: dict[str, Callable[[Arena, bool], Run]] = {
    "GPT step, uncompiled": lambda arena, check: gpt_step(arena, check, compiled=False),
    "GPT step, compiled": lambda arena, check: gpt_step(arena, check, compiled=True),
    "NumPy loop, batch 2048": lambda arena, _: numpy_step(arena, 2048),
    "NumPy loop, batch 32": lambda arena, _: numpy_step(arena, 32),
    "1,000 blocks and no work": lambda arena, _: leases(arena),
}


def turn(arena: Arena, run: Run, records: bool) -> float:
    recording: Any = arena.record(MAX_EVENTS) if records else nullcontext()
    with recording:
        run()  # brings this variant's memory back into the cache
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
    assert not (records and recording.dropped)
    return seconds


def measure(name: str, seconds: float) -> tuple[float, dict[str, float]]:
    """The time with all off, and for each variant the median over rounds of the share it adds."""
    variants = VARIANTS if "GPT" in name else VARIANTS[:-1]
    # One arena and one model serve all but the checker, so that none is luckier in its layout.
    plain, checked = Arena(), Arena()
    runs = {plain: WORKLOADS[name](plain, False), checked: WORKLOADS[name](checked, True)}
    times: dict[str, list[float]] = {variant: [] for variant in variants}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times["off"]) < 3:
        for variant in variants:
            arena = checked if variant == "check" else plain
            plain.trace, plain.poison = "trace" in variant, variant == "poison"
            times[variant].append(turn(arena, runs[arena], "record" in variant))
    added = {
        variant: statistics.median(on / off - 1 for on, off in zip(times[variant], times["off"]))
        for variant in variants[1:]
    }
    return statistics.median(times["off"]), added


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5.0, help="for each GPT row")
    seconds = parser.parse_args().seconds
    rows, misses = [], []
    for name in WORKLOADS:
        off, added = measure(name, seconds if "GPT" in name else seconds / 4)
        cells = [f"{added[v]:+.0%}" if v in added else "" for v in VARIANTS[1:]]
        rows.append([name, f"{1000 * off:.3g} ms", *cells])
        if "GPT" in name:
            misses += [f"{v} on the {name}" for v in VARIANTS[1:4] if added[v] > TARGET]
    print_table("Time added by each diagnostic", ["workload", *VARIANTS], rows)
    if misses:
        sys.exit(f"over {TARGET:.0%}: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
