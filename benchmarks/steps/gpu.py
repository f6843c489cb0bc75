"""The benchmark on a GPU: training steps beside PyTorch, and the arena beside CuPy's pool."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from statistics import median

import numpy as np
from allocator_workloads import LOOPS, Model, make_batch
from tables import print_table

from arena import Arena
from graph import Builder, provenance
from steps.race import Results, race, speed_up
from steps.report import Row, duration, has_one_step, print_times, verdict
from steps.workloads import WORKLOADS

AIMS = {"mlp-small": 3, "gpt-tiny": 3, "gpt-mid": 1}  # compiled, over PyTorch eager
CALLS = 20


def _speed_ups(name: str, results: Results) -> Row:
    eager, captured = (
        speed_up(results["pinarena-cuda"], results[peer])
        for peer in ("torch-cuda", "torch-cuda-graph")
    )
    return name, *verdict(eager, AIMS.get(name), "x"), f"{captured:.2f}x"


def _beside_the_pool(name: str, work: Callable[[], object], arena: Arena, rounds: int) -> Row:
    import cupy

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


def _print_allocators(rounds: int) -> None:
    import cupy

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
    arena = Arena(device="cuda")
    rows = [_beside_the_pool(name, work, arena, rounds) for name, work in works.items()]
    print_table("CuPy on its own pool and on the arena", ["", "pool", "arena", "speed-up"], rows)


def run(cases: Sequence[str], frameworks: Sequence[str], rounds: int, turn: float) -> None:
    try:
        b = Builder(Arena("1MiB", device="cuda"), "cuda")
    except RuntimeError as error:
        raise SystemExit(str(error)) from None
    b.build(b.input("x") + 1).forward(np.ones(1))
    print(provenance(), flush=True)
    names = [name for name in WORKLOADS if name in cases and has_one_step(name)]
    races = {name: race(name, frameworks, rounds, turn) for name in names}
    print_times(races)
    if {"pinarena-cuda", "torch-cuda", "torch-cuda-graph"} <= set(frameworks):
        header = ["workload", "over PyTorch eager", "aim", "over its CUDA graph"]
        print_table("The compiled step", header, [_speed_ups(*it) for it in races.items()])
    _print_allocators(rounds)
