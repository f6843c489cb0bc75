"""The loops that allocator.py times, each in its own process so that a rival can be preloaded.

`python -m allocators.workloads WORKLOAD ALLOCATOR` reads lines of seconds, runs the loop for that
long, and answers each with a line of JSON.
"""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from machine import resident_bytes

from arena import Arena

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from numpy_loop import Model, make_batch

Step = Callable[[], object]


def training(batch: int, width: int) -> Step:
    return partial(Model(width).train_step, *make_batch(batch, width))


def chain() -> Step:
    x, y = make_batch(4096, 2048)  # 32 MiB each
    return lambda: np.sqrt(x * x + y * y) * (x - y) + (x + y) / (1 + np.abs(x * y))


def tiny() -> Step:
    x, y = np.ones(8), np.ones(8)

    def step() -> None:
        for _ in range(100):
            ((x + y) * 2.0 - np.zeros(8)).sum()

    return step


def torch_gpt() -> Step:
    import torch
    from torch_loop import GPT, train_step

    torch.manual_seed(0)
    model = GPT()
    return partial(train_step, model, torch.optim.AdamW(model.parameters()), 32)


def torch_resnet() -> Step:
    from allocators.resnet import make_step

    return make_step()


LOOPS = [(64, 64), (1024, 128), (8192, 64), (16384, 256)]
NUMPY_WORKLOADS: dict[str, Callable[[], Step]] = {
    **{f"{batch}x{width}": partial(training, batch, width) for batch, width in LOOPS},
    "chain": chain,
    "tiny": tiny,
}
TORCH_WORKLOADS: dict[str, Callable[[], Step]] = {"GPT": torch_gpt, "ResNet-18": torch_resnet}


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def take_turn(step: Step, seconds: float) -> dict[str, float]:
    times: list[float] = []
    faults, deadline = page_faults(), time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "faults": (page_faults() - faults) / len(times)}


def main(workload: str, allocator: str) -> None:
    arena = Arena() if allocator == "arena" else None
    if arena:
        arena.install("torch" if workload in TORCH_WORKLOADS else "numpy")
    step = (NUMPY_WORKLOADS | TORCH_WORKLOADS)[workload]()
    step()
    for line in sys.stdin:
        result = take_turn(step, float(line)) | {"peak": resident_bytes("VmHWM")}
        if arena:
            stats = arena.stats()
            result["footprint"] = stats.high_water / stats.live_high_water
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
