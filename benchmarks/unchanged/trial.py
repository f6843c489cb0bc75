"""One model under one contender, in a process of its own.

The processes are forked from one that has imported this file, so no first step pays for an import.
"""

import os
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.compile_fx
import transformers
from machine import forget_peak, resident_bytes

import graph.torch
from unchanged import PEERS
from unchanged.models import CASES, Batch, Task


def _loss_of(output: Any) -> Any:
    return output if isinstance(output, torch.Tensor) else output.loss


def _plain_loop(task: Task, optimizer: Any, backend: str | None) -> Callable[..., Any]:
    """Only the loss leaves the model, so no other output is made if it need not be, or kept."""

    def loss_of(**batch: Any) -> Any:
        return _loss_of(task.forward(**batch))

    forward = torch.compile(loss_of, backend=backend, dynamic=False) if backend else loss_of

    def step(**batch: Any) -> Any:
        loss = forward(**batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _channels_last(batch: Batch) -> Batch:
    return {
        name: x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        for name, x in batch.items()
    }


class Trial:
    def __init__(self, case: str, contender: str, inductor_cache: Path) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(inductor_cache)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(graph.get_num_threads())
        torch.manual_seed(0)
        self.case, self.contender, self.baseline = CASES[case], contender, resident_bytes()
        self.task = self.case.make()
        self.task.model.train()
        self.batches = [self.task.batch() for _ in range(4)]
        if contender in PEERS:  # what a user who tunes PyTorch would do
            torch.distributions.Distribution.set_default_validate_args(False)
            self.task.model.to(memory_format=torch.channels_last)
            self.batches = [_channels_last(batch) for batch in self.batches]
        forget_peak()  # that of loading

    def start(self) -> tuple[float, np.ndarray]:
        """The seconds to the end of the first step. Then the losses of a few steps on one batch,
        and last the loss that the plain model gives in evaluation after them."""
        task, batch = self.task, self.batches[0]
        optimizer = torch.optim.AdamW(task.model.parameters(), self.case.lr, fused=True)
        began = time.perf_counter()
        self.step: Callable[..., Any]
        if self.contender == "step":
            self.step = graph.torch.compile_step(task.forward, optimizer, fallback="error")
        else:
            backend = {"inductor": "inductor", "backend": "pinarena"}.get(self.contender)
            self.step = _plain_loop(task, optimizer, backend)
        losses = [self._loss(batch)]
        seconds = time.perf_counter() - began
        losses += [self._loss(batch) for _ in range(9 if self.case.small else 2)]
        self.growth = resident_bytes("VmHWM") - self.baseline
        task.model.eval()
        with torch.no_grad():
            losses.append(_loss_of(task.forward(**batch)).item())
        task.model.train()
        return seconds, np.array(losses)

    def _loss(self, batch: Batch) -> float:
        return _loss_of(self.step(**batch)).item()

    def turn(self, steps: int) -> float:
        """The mean seconds of a step. A model that fits in the caches first takes one untimed."""
        step, batches = self.step, list(islice(cycle(self.batches), steps))
        if self.case.small:
            step(**batches[-1])
        began = time.perf_counter()
        for batch in batches:
            step(**batch)
        return (time.perf_counter() - began) / steps

    def steps_for(self, seconds: float) -> int:
        steps = 1
        while (each := self.turn(steps)) * steps < seconds / 2:
            steps *= 2
        return max(1, round(seconds / each))

    def memory(self) -> dict[str, int]:
        """The peak growth of the process, from before the model was made."""
        return {"process": self.growth}
