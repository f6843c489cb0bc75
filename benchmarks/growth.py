"""Time and memory at the usual size and at ten times it. Prints a Markdown table, and fails if
either grows by more than its limit.

Time is the process's CPU time on one thread. The sizes take turns, and the least time of the large
one is held against the median of the small one, whose short runs often escape all noise. Memory is
the arena's high water plus the peak of Python's and NumPy's allocations, from one further run.
"""

import argparse
import gc
import sys
import time
import tracemalloc
from importlib import import_module
from statistics import median

from tables import print_table
from tenfold import Case, Run

import graph
from arena import Arena, format_size

# PyTorch comes last, since its many objects slow the cycle collector for whatever follows.
GROUPS = "blocks", "graphs", "pytorch"
TIME_LIMIT = 15  # tenfold, with room for the CPU's caches, which the larger size outgrows
MEMORY_LIMIT = 13


def seconds(run: Run) -> float:
    gc.collect()  # this also leaves the CPU's caches as cold for one size as for the other
    start = time.process_time()
    run()
    return time.process_time() - start


def times(case: Case, size: int, rounds: int) -> tuple[float, float]:
    """Noise only adds time, so it stops at the first round that shows about tenfold."""
    small, large = case(Arena(), size), case(Arena(), 10 * size)
    small()
    quick, slow = [], float("inf")
    for _ in range(rounds):
        quick += [seconds(small) for _ in range(3)]
        slow = min(slow, seconds(large))
        if slow < 12 * median(quick):
            break
    return median(quick), slow


def memory(case: Case, size: int) -> int:
    arena = Arena()
    gc.collect()
    tracemalloc.start()
    workspace = case(arena, size)()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak + (workspace if isinstance(workspace, int) else arena.stats().high_water)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="the most for each case")
    parser.add_argument("--groups", choices=GROUPS, nargs="+", default=GROUPS)
    parser.add_argument("--only", default="", help="the cases whose names have this text")
    options = parser.parse_args()
    graph.set_num_threads(1)
    rows, misses = [], []
    for group in options.groups:
        for name, (case, size, unit) in import_module(f"tenfold.{group}").CASES.items():
            if options.only not in name:
                continue
            quick, slow = times(case, size, options.rounds)
            small, large = memory(case, size), memory(case, 10 * size)
            timing = f"{1000 * quick:.3g} ms", f"{slow / quick:.1f}x"
            sizes = format_size(small), f"{large / small:.1f}x"
            rows.append([name, f"{size:,} {unit}", *timing, *sizes])
            print(*rows[-1], sep="; ", file=sys.stderr)
            if slow > TIME_LIMIT * quick or large > MEMORY_LIMIT * small:
                misses.append(name)
    if not rows:
        sys.exit(f"no case has {options.only!r} in its name")
    header = ["work", "size", "time", "at ten times", "memory", "at ten times"]
    print_table("Growth", header, rows)
    if misses:
        limits = f"{TIME_LIMIT}-fold in time or {MEMORY_LIMIT}-fold in memory"
        sys.exit(f"grew more than {limits}: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
