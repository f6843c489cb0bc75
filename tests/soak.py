"""The long checks of `make soak`. It needs about 18 GiB of memory, for the large arrays."""

import argparse
import resource
from pathlib import Path

import numpy as np
from support.bad_calls import check_bad_calls
from support.fuzz import check_compiled, check_engines
from support.models import assert_clean, tiny_gpt, tokens, uncompiled_step

from graph import Builder, ops, optim
from graph.core.registry import REGISTRY


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def training(steps=100_000):
    """One step in four is uncompiled; shapes vary, and a reset falls now and then."""
    g = tiny_gpt(width=12, layers=1, dropout=0.1)
    opt = optim.AdamW(g.parameters(), max_grad_norm=1.0)
    ways = [uncompiled_step(g, opt), *[g.compile(opt)] * 3]
    batches = [tokens(i, batch=1 + i % 3, time=5 + i % 7) for i in range(21)]
    for i in range(steps):
        loss = ways[i % 4](**batches[i % 21])
        if i % 50 == 0:
            g.arena.reset()
        if i == steps // 10:
            early = resident(), g.arena.stats().high_water
    growth = resident() - early[0]
    assert_clean(g.arena)
    assert np.isfinite(loss)
    assert growth < 1 << 20
    assert g.arena.stats().high_water == early[1]
    print(f"{steps:,} training steps: memory grew {growth >> 10} KiB after the first tenth")


def graphs(count=1000):
    for seed in range(1000, 1000 + count):
        check_compiled(seed)
        check_engines(seed)
    print(f"{count:,} random graphs")


def calls(count=1000):
    for name in REGISTRY:
        check_bad_calls(name, seed=1, count=count)
    print(f"{count * len(REGISTRY):,} spoilt calls")


def large():
    rows, width = 2**21 + 3, 1024
    b = Builder()
    x = b.input("column") + b.input("row")
    product = x @ np.ones((width, 2), "float32")
    outputs = ops.max(x), product[-1], ops.softmax(x)[-1, -1] + 0, ops.sum(x, axis=1)[-1]
    column = (np.arange(rows, dtype="float32") % 5)[:, None]
    column[-1] = 9
    got = b.build(*outputs).compile()(column, np.ones(width, "float32"))
    assert [value.tolist() for value in got] == [10, [10 * width] * 2, 1 / width, 10 * width]
    print(f"an array of {rows * width:,} elements")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (training, graphs, calls, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()
