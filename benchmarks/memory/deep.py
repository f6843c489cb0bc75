"""A deep, wide MLP whose layers are updated during backward, beside the same step with one update
at its end, and PyTorch's. All train with fused AdamW.
"""

import time
from statistics import median
from unittest import mock

import numpy as np
from steps import on_pinarena
from steps.models import Mlp
from steps.race import median_ratio, rotated
from steps.report import duration, mib, verdict
from steps.workloads import Contender, Workload
from tables import print_table
from timing import wait_until_idle

from graph.compile.passes import early_updates

SIZES = (8, 2048), (16, 1024), (32, 512)  # layers, and their width
BATCH, ROUNDS, TARGET_MEMORY = 64, 9, 0.2


def measure(layers: int, width: int, rounds: int = ROUNDS) -> list[str]:
    from steps import on_torch

    workload = Workload(Mlp(BATCH, (*[width] * (layers + 1), 10)))
    weights, batch, size = workload.weights(), workload.batches()[0], workload.weight_bytes()
    sides: dict[str, Contender] = {
        "early": on_pinarena.build(workload, weights, True),
        "late": on_pinarena.build(workload, weights, True),
        "PyTorch": on_torch.build(workload, weights, False),
    }
    inputs = {name: [*map(it.put, batch)] for name, it in sides.items()}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(1 + rounds):  # the first plans, and makes the optimizer's state
        losses = {}
        for name in rotated([*sides], turn):
            bucket = size if name == "late" else early_updates._BUCKET_BYTES
            with mock.patch.object(early_updates, "_BUCKET_BYTES", bucket):
                wait_until_idle()
                start = time.perf_counter()
                losses[name] = sides[name].read(sides[name].step(*inputs[name]))
                times[name] += [time.perf_counter() - start] if turn else []
        np.testing.assert_equal(losses["early"], losses["late"])
        np.testing.assert_allclose(losses["early"], losses["PyTorch"], rtol=1e-2)
    peaks = {name: it.memory(*inputs[name])["peak"] for name, it in sides.items()}
    return [
        f"{layers} x {width}",
        *map(mib, (size, *peaks.values())),
        *verdict(peaks["early"] / size, TARGET_MEMORY, "x", False),
        *[duration(median(own)) for own in times.values()],
        f"{median_ratio(times['late'], times['early']):.2f}x",
    ]


def report() -> None:
    memory = ["MiB weights", "MiB early", "MiB late", "MiB PyTorch", "early over weights", "target"]
    times = ["time early", "time late", "time PyTorch", "speed-up over late"]
    print_table(
        f"A step of an MLP on {BATCH} rows, with each layer updated early, in backward, or all "
        "late, after it. The MiB are those of our plan, or of PyTorch's profiler",
        ["layers x width", *memory, *times],
        [measure(*size) for size in SIZES],
    )
