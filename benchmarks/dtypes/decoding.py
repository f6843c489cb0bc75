"""Greedy decoding at batch 1, with the weights and the key-value cache in each side's dtype."""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from steps.race import Result, speed_up, take_turns
from steps.report import duration, verdict
from tables import print_table

from dtypes.sides import BASELINE, OURS, sides, started

TARGET = 1.6
PROMPT, TOKENS = [*range(16)], 16


class Decoder:
    """One side. It lives in the worker's process."""

    def __init__(self, workload: str, side: str, folder: Path) -> None:
        self.framework, dtype = side.split()
        self.run: Callable[[list[int], int], Iterable[int]]
        if self.framework == "pinarena":
            from gpt2 import GPT2, Sampler

            self.model: Any = Sampler(GPT2(folder, dtype), temperature=0)
        else:
            import sampling

            self.model = sampling.load(folder, dtype)

    def start(self) -> tuple[float, np.ndarray]:
        """Warms up, and gives the seconds that it took and the tokens."""
        began = time.perf_counter()
        if self.framework == "pinarena":
            self.run = lambda *request: (token for token, _ in self.model.sample(*request))
        else:
            self._tune_peer()
        tokens = np.array([*self._tokens()])
        return time.perf_counter() - began, tokens

    def _tune_peer(self) -> None:
        """GPT-2's matrices are (inputs, outputs), and some of PyTorch's kernels are faster if they
        lie the other way. It keeps the faster layout."""
        import sampling

        self.run = sampling.loop(self.model, self.model)
        matrices = [p for p in self.model.transformer.h.parameters() if p.ndim == 2]
        plain, seconds = [p.data for p in matrices], min(self.turn(), self.turn())
        for p in matrices:
            p.data = sampling.copied(p.data.T).T
        if seconds < min(self.turn(), self.turn()):
            for p, data in zip(matrices, plain):
                p.data = data
        if self.framework == "torch-compile":
            self.run = sampling.compiled_loop(self.model, len(PROMPT) + 1 + TOKENS)

    def _tokens(self) -> Iterator[int]:
        return iter(self.run(PROMPT, 1 + TOKENS))

    def turn(self) -> float:
        """The mean seconds of a token. The pass over the prompt is not timed."""
        tokens = self._tokens()
        next(tokens)
        began = time.perf_counter()
        list(tokens)
        return (time.perf_counter() - began) / TOKENS


def run(args: argparse.Namespace, folder: Path) -> None:
    with started(sides(args, args.compile), Decoder, "decoding", folder) as workers:
        results = {name: Result(*worker.ask(Decoder.start)) for name, worker in workers.items()}
        take_turns(results, args.rounds, lambda name: workers[name].ask(Decoder.turn))
    baseline = results[BASELINE]
    rows = [
        [
            name,
            f"{duration(it.seconds)} ± {it.spread:.0%}",
            f"{np.cumprod(it.outputs == baseline.outputs).sum()} of {len(it.outputs)}",
            *verdict(speed_up(it, baseline), TARGET if name == OURS else None, "x"),
        ]
        for name, it in results.items()
    ]
    header = ["", "a token", "first tokens like our float32's", "speed over our float32", "target"]
    print_table(f"GPT-2 decoding at batch 1, after a prompt of {len(PROMPT)}", header, rows)
