"""Each contender has a process of its own. It is stopped whenever another runs, since thread pools
that spin after a step would otherwise take cores from the next contender."""

import importlib
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steps.workloads import WORKLOADS


class Framework(NamedTuple):
    label: str
    module: str
    compiled: bool
    engine: str = "native"


FRAMEWORKS = {
    "pinarena": Framework("pinarena compiled", "on_pinarena", True),
    "pinarena-eager": Framework("pinarena eager", "on_pinarena", False),
    "torch": Framework("PyTorch eager", "on_torch", False),
    "torch-compile": Framework("torch.compile", "on_torch", True),
    "jax": Framework("jax.jit", "on_jax", True),
    "pinarena-cuda": Framework("pinarena compiled", "on_pinarena_cuda", True, "cuda"),
    "pinarena-cuda-eager": Framework("pinarena eager", "on_pinarena_cuda", False, "cuda"),
    "torch-cuda": Framework("PyTorch eager", "on_torch_cuda", False, "cuda"),
    "torch-cuda-graph": Framework("PyTorch, CUDA graph", "on_torch_cuda", True, "cuda"),
}
PEERS = ("torch", "torch-compile", "jax")
CHECKED_STEPS = 10


def resident_bytes(field: str = "VmRSS") -> int:
    """The process's memory by Linux's account: now, or with "VmHWM" at its peak."""
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kib)


class Trial:
    """One workload in one framework. It lives in the worker's process."""

    def __init__(self, workload: str, framework: str) -> None:
        self.workload, self.framework = WORKLOADS[workload], FRAMEWORKS[framework]
        self.module = importlib.import_module(f"steps.{self.framework.module}")
        self.weights, self.batches = self.workload.weights(), self.workload.batches()
        self.baseline = resident_bytes()

    def start(self) -> tuple[float, np.ndarray]:
        """The seconds from having the weights to the end of the first step, and the results of the
        first few steps, all on one batch."""
        began = time.perf_counter()
        self.contender = it = self.module.build(
            self.workload, self.weights, self.framework.compiled
        )
        batch = [it.put(array) for array in self.batches[0]]
        results = [it.read(it.step(*batch))]
        seconds = time.perf_counter() - began
        results += [it.read(it.step(*batch)) for _ in range(CHECKED_STEPS - 1)]
        self.growth = resident_bytes("VmHWM") - self.baseline
        self.batches = [(it.put(x), it.put(y)) for x, y in self.batches]
        return seconds, np.array(results)

    def burst(self, steps: int) -> float:
        """The mean seconds of a step. The first is not timed: it finds the caches cold."""
        step, read = self.contender.step, self.contender.read
        read(step(*self.batches[-1]))
        began = time.perf_counter()
        for x, y in islice(cycle(self.batches), steps):
            result = step(x, y)
        read(result)
        return (time.perf_counter() - began) / steps

    def steps_for(self, seconds: float) -> int:
        """Warms up, and finds how many steps take about this long."""
        steps = 1
        while (each := self.burst(steps)) * steps < seconds / 2:
            steps *= 2
        return max(2, round(seconds / each))

    def memory(self) -> dict[str, int]:
        return {"process": self.growth, **self.contender.memory(*self.batches[0])}


def _serve(pipe: Connection, workload: str, framework: str) -> None:
    trial = Trial(workload, framework)
    pipe.send("ready")
    with suppress(EOFError, BrokenPipeError):  # the runner has finished
        while True:
            method, args = pipe.recv()
            pipe.send(method(trial, *args))


class Worker:
    def __init__(self, workload: str, framework: str) -> None:
        self._name = f"{framework} on {workload}"
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, workload, framework))
        self._process.start()
        theirs.close()

    def wait(self) -> Any:
        """Waits for the process's next answer, and then stops it."""
        try:
            answer = self._pipe.recv()
        except EOFError:
            raise SystemExit(f"{self._name} failed") from None
        self._signal(signal.SIGSTOP)
        return answer

    def ask(self, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a method of the process's Trial."""
        self._signal(signal.SIGCONT)
        self._pipe.send((method, args))
        return self.wait()

    def close(self) -> None:
        self._pipe.close()
        if self._process.is_alive():
            self._signal(signal.SIGCONT)
        self._process.join(timeout=10)
        self._process.kill()
        self._process.join()

    def _signal(self, number: int) -> None:
        assert self._process.pid is not None
        os.kill(self._process.pid, number)
