"""A small GPT learns the English in Python's own help, from the same weights and batches on every
side. The weights that each ends with are judged alike: in float32, on all of the held-out text."""

import argparse
from collections.abc import Iterable, Mapping
from pydoc_data.topics import topics

import numpy as np
from steps import on_pinarena
from steps.models import Batch, Gpt
from steps.report import verdict
from steps.workloads import BETAS, EPS, WEIGHT_DECAY, Workload
from tables import print_table

from dtypes.sides import BASELINE, OURS, sides
from graph.engines.dtypes import named

TARGET = 2
BATCH, TIME, PEAK_LR, WARM_UP = 16, 32, 5e-3, 50
Weights = Mapping[str, np.ndarray]
Lessons = Iterable[tuple[float, Batch]]  # each step's learning rate and batch


def ours(workload: Workload, weights: Weights, lessons: Lessons) -> Weights:
    g = on_pinarena.make_graph(workload, weights)
    step = g.compile(opt := on_pinarena.make_optimizer(g))
    for lr, batch in lessons:
        opt.lr = lr
        step(*batch)
    return {p.name: p.data.astype("float32") for p in g.parameters()}


def theirs(workload: Workload, weights: Weights, lessons: Lessons) -> Weights:
    import torch
    from steps.on_torch import forward_of, put, read

    w = {name: put(array).clone().requires_grad_() for name, array in weights.items()}
    opt = torch.optim.AdamW(w.values(), PEAK_LR, BETAS, EPS, WEIGHT_DECAY, fused=True)
    for lr, batch in lessons:
        opt.param_groups[0]["lr"] = lr
        opt.zero_grad()
        forward_of(workload, w)(*map(put, batch)).backward()
        opt.step()
    return {name: read(tensor) for name, tensor in w.items()}


def windows(ids: np.ndarray, starts: np.ndarray) -> Batch:
    places = starts[:, None] + np.arange(TIME)
    return ids[places], ids[places + 1]


def held_out_losses(names: Iterable[str], steps: int, width: int = 64) -> dict[str, float]:
    """Each side's after training, and that of the first weights as "untrained"."""
    text = "\n".join(dict.fromkeys(topics.values())).encode()
    alphabet, ids = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    training, held_out = np.split(ids, [len(ids) - len(ids) // 10])
    workload = Workload(Gpt(BATCH, TIME, width, 2, 4, len(alphabet)))
    starts = np.random.default_rng(0).integers(0, len(training) - TIME, (steps, BATCH))
    rates = [PEAK_LR * min((i + 1) / WARM_UP, 1 - i / steps) for i in range(steps)]
    lessons = [(lr, windows(training, it)) for lr, it in zip(rates, starts)]
    exam = windows(held_out, np.arange(0, len(held_out) - TIME, TIME))

    def loss(weights: Weights) -> float:
        return float(on_pinarena.make_graph(workload, weights).compile()(*exam))

    losses = {"untrained": loss(workload.weights())}
    for name in names:
        framework, dtype = name.split()
        weights = {key: array.astype(named(dtype)) for key, array in workload.weights().items()}
        train = ours if framework == "pinarena" else theirs
        losses[name] = loss(train(workload, weights, lessons))
    return losses


def run(args: argparse.Namespace) -> None:
    losses, rows = held_out_losses(sides(args), args.steps), []
    for name, loss in losses.items():
        distance = 100 * abs(loss / losses[BASELINE] - 1)
        most = TARGET if name == OURS else None
        rows.append([name, f"{loss:.4f}", *verdict(distance, most, "%", False)])
    header = ["", "held-out loss", "distance from our float32's", "target"]
    print_table(f"A GPT after {args.steps} steps of {BATCH} x {TIME} characters", header, rows)
