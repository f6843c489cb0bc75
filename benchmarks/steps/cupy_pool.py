"""The arena beside CuPy's own memory pool, under CuPy's arrays."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median

import cupy
import numpy as np
from allocators.workloads import LOOPS, Model, make_batch
from tables import print_table

from arena import Arena
from steps.report import Row, duration

CAPACITY = "2GiB"
CALLS = 20


def _beside_the_pool(name: str, work: Callable[[], object], arena: Arena, rounds: int) -> Row:
    def seconds(on_arena: bool) -> float:
        with arena.use() if on_arena else nullcontext():
            work()  # fills the pool, and the cache of kernels
            cupy.cuda.Device().synchronize()
            began = time.perf_counter()
            for _ in range(CALLS):
                work()
            cupy.cuda.Device().synchronize()
            return (time.perf_counter() - began) / CALLS

    pool, ours = map(median, zip(*[(seconds(False), seconds(True)) for _ in range(rounds)]))
    return name, duration(pool), duration(ours), f"{pool / ours:.2f}x"


def print_beside_the_pool(rounds: int) -> None:
    def training(batch: int, width: int) -> Callable[[], object]:
        model, data = Model(width), [*map(cupy.asarray, make_batch(batch, width))]
        for arrays in (model.params, model.means, model.variances):
            arrays[:] = map(cupy.asarray, arrays)  # NumPy's functions then hand over to CuPy's
        return lambda: model.train_step(*data)

    sizes = np.random.default_rng(0).integers(1, 1 << 20, 1000).tolist()
    works: dict[str, Callable[[], object]] = {
        "1,000 arrays made and dropped": lambda: [cupy.empty(n, "uint8") for n in sizes],
        **{f"{batch}x{width} loop": training(batch, width) for batch, width in LOOPS},
    }
    arena = Arena(CAPACITY, device="cuda")
    rows = [_beside_the_pool(name, work, arena, rounds) for name, work in works.items()]
    print_table("CuPy on its own pool and on the arena", ["", "pool", "arena", "speed-up"], rows)
