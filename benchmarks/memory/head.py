"""A language model's head and loss in tiles, beside the same step with whole logits and PyTorch's.

The model is an embedding and a head with a bias that shares its table. It trains with plain SGD.
"""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
from steps.race import median_ratio, rotated
from steps.report import duration, mib, verdict
from tables import print_table
from timing import wait_until_idle

from graph import Builder, Parameter, ops, optim
from graph.compile.passes import heads

VOCABULARY, TOKENS, WIDTHS, ROUNDS, RATE = 40_000, 3_000, (128, 256, 768), 5, 0.1
LOGITS_BYTES = 4 * VOCABULARY * TOKENS
TARGET_MEMORY, TARGET_TIME = 0.15, 1.0
NO_TILES = (heads.TILINGS[0]._replace(least_logits=LOGITS_BYTES),)

Side = tuple[Callable[[], Any], int]
"""A step that has run once, and its peak in bytes."""


def ours(table: np.ndarray, ids: np.ndarray, tilings: Sequence[heads.Tiling]) -> Side:
    b, weight = Builder(), Parameter(table.copy())
    bias = Parameter(np.zeros(VOCABULARY, np.float32))
    logits = ops.linear(ops.embedding(b.input("x"), weight), weight, bias)
    g = b.build(ops.cross_entropy(logits, b.input("y")))
    step = g.compile(optim.SGD(g.parameters(), lr=RATE))
    with mock.patch.object(heads, "TILINGS", tilings):
        step(*ids)
    return lambda: step(*ids), step.plan.peak_bytes


def pytorch(table: np.ndarray, ids: np.ndarray) -> Side:
    import torch
    from steps.on_torch import profiled_peak

    F, (x, y) = torch.nn.functional, torch.from_numpy(ids)
    weight, bias = map(torch.nn.Parameter, (torch.tensor(table), torch.zeros(VOCABULARY)))
    optimizer = torch.optim.SGD([weight, bias], lr=RATE)

    def step() -> float:
        loss = F.cross_entropy(F.linear(F.embedding(x, weight), weight, bias), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, profiled_peak(step)


def measure(width: int, rounds: int = ROUNDS) -> list[str]:
    rng = np.random.default_rng(0)
    table = (rng.random((VOCABULARY, width), np.float32) - 0.5) / 8
    ids = rng.integers(VOCABULARY, size=(2, TOKENS))
    sides = {
        "tiled": ours(table, ids, heads.TILINGS),
        "whole": ours(table, ids, NO_TILES),
        "PyTorch": pytorch(table, ids),
    }
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        losses = {}
        for name in rotated([*sides], turn):
            wait_until_idle()
            start = time.perf_counter()
            losses[name] = sides[name][0]()
            times[name].append(time.perf_counter() - start)
        np.testing.assert_equal(losses["tiled"], losses["whole"])
        np.testing.assert_allclose(losses["tiled"], losses["PyTorch"], rtol=1e-4)
    # Beyond this width, the weight's gradient alone is larger than the target.
    is_held = width <= 256
    share = sides["tiled"][1] / LOGITS_BYTES
    ratio = median_ratio(times["tiled"], times["whole"])
    return [
        str(width),
        *[mib(peak) for _, peak in sides.values()],
        *verdict(share, TARGET_MEMORY if is_held else None, "x", False),
        *[duration(median(own)) for own in times.values()],
        *verdict(ratio, TARGET_TIME if is_held else None, "x", False),
    ]


def report() -> None:
    memory = ["MiB tiled", "MiB whole", "MiB PyTorch", "tiled over the logits", "target"]
    times = ["time tiled", "time whole", "time PyTorch", "tiled over whole", "target"]
    print_table(
        f"A step of a head of {VOCABULARY:,} words on {TOKENS:,} tokens, whose logits take "
        f"{mib(LOGITS_BYTES)} MiB. The MiB are those of our plan, or of PyTorch's profiler",
        ["width", *memory, *times],
        map(measure, WIDTHS),
    )
