"""The time that `Arena.track` adds to a training step of a Hugging Face BERT.

The variants take steps by turns, so that drift in the machine falls on all alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tables import print_table
from transformers import BertConfig, BertForSequenceClassification

from arena import Arena

#: Layers, width, batch and length. The last two have the sizes of BERT-Tiny and BERT-Mini.
SIZES = [(2, 64, 8, 32), (2, 128, 8, 64), (4, 256, 8, 128)]


def stepper(
    config: Any, batch: dict[str, Any], around: Callable[[Any], AbstractContextManager[object]]
) -> Callable[[], float]:
    """Gives a function that takes a step inside `around(model)`, and returns its seconds."""
    model = BertForSequenceClassification(config)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        start = time.perf_counter()
        with around(model):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.perf_counter() - start

    return step


def measure(layers: int, width: int, rows: int, length: int, seconds: float) -> list[str]:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=1000,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=4 * width,
    )
    batch = {"input_ids": torch.randint(1000, (rows, length)), "labels": torch.randint(2, (rows,))}
    # An arena that has once been tracked goes on watching its peak, so `use` gets its own.
    used, tracked = Arena(), Arena()
    steps = [stepper(config, batch, lambda _: nullcontext())]
    with used.use("torch"):
        steps.append(stepper(config, batch, lambda _: used.use("torch")))
    with tracked.use("torch"):
        steps.append(stepper(config, batch, tracked.track))
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < deadline:
        rounds.append([step() for step in steps])
    return [
        f"{layers} layers of width {width}, batch {rows} x {length}",
        f"{1000 * statistics.median(times[0] for times in rounds):.3g} ms",
        *(f"{statistics.median(it[2] / it[base] - 1 for it in rounds):+.1%}" for base in (0, 1)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10.0, help="for each row")
    seconds = parser.parse_args().seconds
    rows = [measure(*size, seconds) for size in SIZES]
    header = ["BERT", "plain PyTorch", "track, over that", 'over use("torch")']
    print_table("Time added by track", header, rows)


if __name__ == "__main__":
    main()
