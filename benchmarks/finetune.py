"""A distilgpt2 training step beside `transformers` on PyTorch: time, and peak process memory.

Both train every weight with dropout, clipping and fused AdamW. Each round starts a new process,
whose first step is not timed. Memory beyond the weights and moments is the process's peak, less its
size once the model is loaded, less the two moments. Dropout makes the two losses differ.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from machine import forget_peak, resident_bytes
from steps.report import duration, mib, verdict
from tables import print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from gpt2 import GPT2, find_model

from graph import Builder, get_num_threads, ops, optim

TARGET_SPEED, TARGET_MEMORY = 1.15, 0.7
Trainer = tuple[Callable[[np.ndarray], float], int]  # a step, and the bytes of the weights


def pinarena(folder: Path) -> Trainer:
    b = Builder()
    g = b.build(ops.cross_entropy(GPT2(folder)(b.input("x")), b.input("y")))
    step = g.compile(optim.AdamW(g.parameters(), lr=1e-5, max_grad_norm=1.0))
    nbytes = sum(p.data.nbytes for p in g.parameters())
    return lambda ids: float(step(ids[:, :-1], ids[:, 1:])), nbytes


def transformers(folder: Path) -> Trainer:
    import torch
    from transformers import GPT2LMHeadModel

    torch.set_num_threads(get_num_threads())
    model = GPT2LMHeadModel.from_pretrained(folder, attn_implementation="sdpa").train()
    for p in model.parameters():  # off the mapped file, so that they count as weights, as ours do
        p.data = p.data.clone()
    opt = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(array: np.ndarray) -> float:
        ids = torch.from_numpy(array)
        loss = torch.nn.functional.cross_entropy(
            model(ids[:, :-1], use_cache=False).logits.flatten(0, 1), ids[:, 1:].flatten()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        opt.step()
        opt.zero_grad()
        return loss.item()

    return step, sum(p.nbytes for p in model.parameters())


SIDES = {"pinarena": pinarena, "transformers": transformers}


def measure(args: argparse.Namespace) -> dict:
    step, weights = SIDES[args.side](find_model(args.model))
    ids = np.random.default_rng(0).integers(0, 50257, (args.batch, args.context + 1))
    forget_peak()  # that of loading
    before, seconds = resident_bytes(), []
    for _ in range(args.steps + 1):
        start = time.perf_counter()
        loss = step(ids)
        seconds.append(time.perf_counter() - start)
    peak = resident_bytes("VmHWM")
    return {
        "seconds": seconds[1:],
        "peak": peak,
        "beyond": peak - before - 2 * weights,
        "loss": loss,
    }


def report(runs: dict[str, list[dict]], title: str) -> None:
    rows, figures = [], []
    for side, results in runs.items():
        seconds = statistics.median(s for result in results for s in result["seconds"])
        peak, beyond = (min(result[key] for result in results) for key in ("peak", "beyond"))
        rows.append([side, duration(seconds), mib(peak), mib(beyond), f"{results[0]['loss']:.2f}"])
        figures.append((seconds, beyond))
    header = ["", "step", "peak process, MiB", "beyond weights and moments, MiB", "last loss"]
    print_table(title, header, rows)
    (our_time, our_memory), (their_time, their_memory) = figures
    ratios = [
        ["speed", *verdict(their_time / our_time, TARGET_SPEED, "x")],
        ["memory beyond", *verdict(our_memory / their_memory, TARGET_MEMORY, "x", False)],
    ]
    print_table("pinarena over transformers", ["", "measured", "target"], ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    for name, default in {"batch": 4, "context": 128, "steps": 3, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.batch, args.context, args.steps, args.rounds) < 1:
        parser.error("every count must be at least 1")
    if args.side:
        print(json.dumps(measure(args)))
        return
    runs: dict[str, list[dict]] = {side: [] for side in SIDES}
    for side in [*SIDES] * args.rounds:
        command = [sys.executable, __file__, *sys.argv[1:], "--side", side]
        runs[side].append(json.loads(subprocess.check_output(command)))
    report(runs, f"One training step of {args.model} on {args.batch} x {args.context} tokens")


if __name__ == "__main__":
    main()
