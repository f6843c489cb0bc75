"""The time that `Arena.track` adds to a training step of a Hugging Face BERT.

One model takes steps with and without it by turns, so that drift in the machine falls on both.
"""

import argparse
import statistics
import time
from contextlib import AbstractContextManager

import torch
from tables import print_table
from transformers import BertConfig, BertForSequenceClassification

from arena import Arena

#: Layers, width, batch and length. The last two have the sizes of BERT-Tiny and BERT-Mini.
SIZES = [(2, 64, 8, 32), (2, 128, 8, 64), (4, 256, 8, 128)]


def measure(layers: int, width: int, batch: int, length: int, seconds: float) -> list[str]:
    torch.manual_seed(0)
    arena = Arena()
    config = BertConfig(
        vocab_size=1000,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=4 * width,
    )
    models, optimizers = {}, {}
    # An arena that has once been tracked goes on watching its peak, so the baseline has its own.
    plain = Arena()
    for it in (plain, arena):
        with it.use("torch"):
            models[it] = BertForSequenceClassification(config)
        optimizers[it] = torch.optim.AdamW(models[it].parameters())
    ids, labels = torch.randint(1000, (batch, length)), torch.randint(2, (batch,))

    def step(on: Arena, context: AbstractContextManager[object]) -> float:
        start = time.perf_counter()
        with context:
            models[on](input_ids=ids, labels=labels).loss.backward()
            optimizers[on].step()
            optimizers[on].zero_grad()
        return time.perf_counter() - start

    rounds: list[tuple[float, float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < deadline:
        rounds.append((step(plain, plain.use("torch")), step(arena, arena.track(models[arena]))))
    return [
        f"{layers} layers of width {width}, batch {batch} x {length}",
        f"{1000 * statistics.median(off for off, _ in rounds):.3g} ms",
        f"{statistics.median(on / off - 1 for off, on in rounds):+.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10.0, help="for each row")
    seconds = parser.parse_args().seconds
    rows = [measure(*size, seconds) for size in SIZES]
    print_table("Time added by track", ["BERT", 'under use("torch")', "track"], rows)


if __name__ == "__main__":
    main()
