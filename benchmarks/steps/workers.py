"""Each contender has a process of its own. It is stopped whenever another runs, since thread pools
that spin after a step would otherwise take cores from the next contender."""

import importlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from machine import resident_bytes

from steps.commits import check_imported_from, import_from
from steps.workloads import WORKLOADS


class Framework(NamedTuple):
    label: str
    module: str
    compiled: bool
    engine: str = "native"
    tf32: bool = False
    """Its products keep 10 of the 23 bits of each float32 factor."""


FRAMEWORKS = {
    "pinarena": Framework("pinarena compiled", "on_pinarena", True),
    "pinarena-eager": Framework("pinarena eager", "on_pinarena", False),
    "older": Framework("older compiled", "on_pinarena", True),
    "older-eager": Framework("older eager", "on_pinarena", False),
    "torch": Framework("PyTorch eager", "on_torch", False),
    "torch-compile": Framework("torch.compile", "on_torch", True),
    "jax": Framework("jax.jit", "on_jax", True),
    "pinarena-cuda": Framework("pinarena compiled", "on_pinarena_cuda", True, "cuda"),
    "pinarena-cuda-eager": Framework("pinarena eager", "on_pinarena_cuda", False, "cuda"),
    "torch-cuda": Framework("PyTorch eager", "on_torch_cuda", False, "cuda"),
    "torch-cuda-tf32": Framework("PyTorch eager, TF32", "on_torch_cuda", False, "cuda", True),
    "torch-cuda-graph": Framework("CUDA graph", "on_torch_cuda", True, "cuda"),
    "torch-cuda-graph-tf32": Framework("CUDA graph, TF32", "on_torch_cuda", True, "cuda", True),
}
PEERS = ("torch", "torch-compile", "jax")
OLDER = {"pinarena-eager": "older-eager", "pinarena": "older"}
"""Each contender of ours, and the same one at the commit that `--against` names."""
FIXED_SHAPES = ("torch-compile", "jax")
"""These compile for seconds at each new shape, so they sit out the loops whose shapes change."""
CHECKED_STEPS = 10


class Failure(SystemExit):
    """A contender died, or did other work than the rest."""


class Trial:
    """One workload in one framework. It lives in the worker's process."""

    def __init__(self, workload: str, framework: str, commit: Path | None) -> None:
        self.workload, self.framework = WORKLOADS[workload], FRAMEWORKS[framework]
        self.commit = commit
        if commit:
            import_from(commit)
        self.module = importlib.import_module(f"steps.{self.framework.module}")
        self.weights, self.batches = self.workload.weights(), self.workload.batches()
        self.most_steps = self.workload.most_steps()
        self.baseline = resident_bytes()

    def can_run(self) -> bool:
        """False in an older commit that lacks what the workload needs."""
        try:
            return not self.commit or bool(pkgutil.resolve_name(f"graph:{self.workload.needs}"))
        except AttributeError:
            return False

    def start(self) -> tuple[float, np.ndarray]:
        """The seconds from having the weights to the end of the first step, and the results of the
        first few steps, all on one batch."""
        options = {"tf32": True} if self.framework.tf32 else {}
        began = time.perf_counter()
        self.contender = it = self.module.build(
            self.workload, self.weights, self.framework.compiled, **options
        )
        batch = [it.put(array) for array in self.batches[0]]
        results = [it.read(it.step(*batch))]
        seconds = time.perf_counter() - began
        results += [it.read(it.step(*batch)) for _ in range(CHECKED_STEPS - 1)]
        self.growth = resident_bytes("VmHWM") - self.baseline
        self.stream = self.workload.stream(it.put)
        if self.commit:
            check_imported_from(self.commit)
        return seconds, np.array(results)

    def _take(self, steps: int) -> list[tuple[Any, Any]]:
        batches = list(islice(self.stream, steps))
        if len(batches) < steps:
            raise SystemExit("the workload has run out of new shapes: ask for fewer rounds")
        return batches

    def results(self, steps: int) -> np.ndarray:
        """What the next steps of the stream give."""
        it = self.contender
        return np.array([it.read(it.step(x, y)) for x, y in self._take(steps)])

    def turn(self, steps: int) -> float:
        """The mean seconds of a step. One more comes first, untimed: it finds the caches cold."""
        step, read = self.contender.step, self.contender.read
        first, *batches = self._take(1 + steps)
        read(step(*first))
        began = time.perf_counter()
        for x, y in batches:
            result = step(x, y)
        read(result)
        return (time.perf_counter() - began) / steps

    def steps_for(self, seconds: float, turns: int) -> int:
        """Warms up, and finds how many steps take about this long. A stream that ends is shared
        out among the turns."""
        self.results(self.workload.warm_up_steps())
        steps = 1
        # The warm-up uses at most four turns' worth of the stream.
        most = sys.maxsize if self.most_steps is None else self.most_steps // (turns + 5) - 1
        while (each := self.turn(steps)) * steps < seconds / 2 and steps < most:
            steps *= 2
        return max(1, min(most, round(seconds / each)))

    def memory(self) -> dict[str, int]:
        """The peak growth of the process over the first steps and over all of them, and the
        framework's own account."""
        growth = {"process": self.growth, "run": resident_bytes("VmHWM") - self.baseline}
        return growth | self.contender.memory(*map(self.contender.put, self.batches[0]))

    def profile(self) -> str:
        return self.contender.profile(*map(self.contender.put, self.batches[0]))


def _serve(pipe: Connection, make_trial: Callable[..., Any], *arguments: Any) -> None:
    trial = make_trial(*arguments)
    pipe.send("ready")
    with suppress(EOFError, BrokenPipeError):  # the runner has finished
        while True:
            method, args = pipe.recv()
            pipe.send(method(trial, *args))


class Worker:
    """The process of `make_trial(workload, framework, folder)`. For a Trial, the folder is that of
    a built commit to import pinarena from."""

    def __init__(
        self,
        workload: str,
        framework: str,
        folder: Path | None = None,
        make_trial: Callable[..., Any] = Trial,
        start_method: str = "spawn",
    ) -> None:
        self._name = f"{framework} on {workload}"
        context: Any = multiprocessing.get_context(start_method)
        self._pipe, theirs = context.Pipe()
        arguments = theirs, make_trial, workload, framework, folder
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def wait(self) -> Any:
        """Waits for the process's next answer, and then stops it."""
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise Failure(f"{self._name} failed") from None
        self._signal(signal.SIGSTOP)
        return answer

    def ask(self, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a method of the process's trial."""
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
