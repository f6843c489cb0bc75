"""The memory that it takes to train adapters on a frozen GPT-2."""

import argparse
from collections.abc import Callable
from importlib import import_module
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from machine import forget_peak, resident_bytes
from steps.report import mib, verdict
from tables import print_table

from dtypes.sides import OURS, sides, started

RANK, TOKENS, STEPS = 8, 32, 3
# A second copy of the base, even in bfloat16, would bring the process to four bytes a weight.
TARGET_HELD, TARGET_RESIDENT = 2, 3


class Trainer(NamedTuple):
    step: Callable[[np.ndarray], Any]
    base: list[Any]
    """The frozen weights, as arrays or tensors."""
    plan_bytes: Callable[[], int | None] = lambda: None


def ours(folder: Path, dtype: str) -> Trainer:
    from gpt2 import GPT2

    from graph import Builder, ops, optim

    model, b = GPT2(folder, dtype), Builder()
    base = [p.data for p in model.parameters()]
    model.adapt(RANK)
    ids = b.input("ids")
    g = b.build(ops.cross_entropy(model(ids[:, :-1]), ids[:, 1:]))
    step = g.compile(optim.AdamW(g.parameters()))
    return Trainer(step, base, lambda: step.plan.peak_bytes)


def theirs(folder: Path, dtype: str) -> Trainer:
    import sampling
    import torch
    from transformers import Conv1D

    model = sampling.load(folder, dtype).train().requires_grad_(False)
    model.loss_type = "ForCausalLM"
    adapters = torch.nn.ModuleDict()
    for name, layer in model.named_modules():
        if isinstance(layer, Conv1D):
            down, up = (
                torch.nn.Linear(layer.nx, RANK, False),
                torch.nn.Linear(RANK, layer.nf, False),
            )
            torch.nn.init.zeros_(up.weight)
            adapters[name.replace(".", " ")] = it = torch.nn.Sequential(down, up).to(model.dtype)
            layer.register_forward_hook(lambda _, inputs, y, it=it: y + it(*inputs))
    opt = torch.optim.AdamW(adapters.parameters(), fused=True)

    def step(array: np.ndarray) -> None:
        ids = torch.from_numpy(array)
        model(ids, labels=ids, use_cache=False).loss.backward()
        opt.step()
        opt.zero_grad()

    return Trainer(step, [*model.parameters()])


class Tuner:
    """One side. It lives in the worker's process."""

    def __init__(self, workload: str, side: str, folder: Path) -> None:
        framework, self.dtype = side.split()
        self.make, self.folder = ours if framework == "pinarena" else theirs, folder
        import_module("gpt2" if framework == "pinarena" else "sampling")  # which is no growth

    def measure(self) -> tuple[int, int, int | None, int]:
        """The base's weights and bytes, the plan's bytes, and the peak growth of the process."""
        before, trainer = resident_bytes(), self.make(self.folder, self.dtype)
        forget_peak()  # that of loading, which counts the mapped file
        for _ in range(STEPS):
            trainer.step(np.arange(TOKENS + 1)[None])
        weights = sum(prod(it.shape) for it in trainer.base)
        held = sum(it.nbytes for it in trainer.base)
        return weights, held, trainer.plan_bytes(), resident_bytes("VmHWM") - before


def run(args: argparse.Namespace, folder: Path) -> None:
    rows = []
    with started(sides(args), Tuner, "adapters", folder) as workers:
        for name, worker in workers.items():
            weights, held, plan, growth = worker.ask(Tuner.measure)
            most = (TARGET_HELD, TARGET_RESIDENT) if name == OURS else (None, None)
            row = [name, mib(held), *verdict(held / weights, most[0], "", False)]
            row += mib(plan) if plan else "", mib(growth)
            rows.append([*row, *verdict(growth / weights, most[1], "", False)])
    each = "bytes a weight", "target"
    print_table(
        f"Training adapters of rank {RANK} on a frozen GPT-2, on {TOKENS} tokens a step",
        ["", "base, MiB", *each, "plan, MiB", "peak growth of the process, MiB", *each],
        rows,
    )
