"""The engine that runs the kernels of csrc/cuda, in order on its arena's stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from arena import Arena
from arena.devices.cuda import CudaDevice
from graph.engines.base import Counter, Engine, Replay
from graph.engines.cuda.driver import Stream, gpu_of
from graph.engines.cuda.launcher import Launcher
from graph.engines.cuda.launches import LOWERINGS
from graph.engines.cuda.replay import GraphReplay
from graph.engines.errors import GraphError
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch, Operands
from graph.engines.tensor import Spec, Tensor


class CudaEngine(Engine):
    name = "cuda"
    device = "cuda"

    def __init__(self, arena: Arena) -> None:
        super().__init__(arena)
        device = self.memory.device
        if not isinstance(device, CudaDevice):
            raise GraphError(f"the cuda engine needs an Arena(device='cuda'), not {arena!r}")
        if missing := device.missing_for_engine():
            raise GraphError(f"the cuda engine needs {missing}")
        self._gpu = gpu_of(device.driver, device.context)
        self._launcher = Launcher(self.memory, Stream(self._gpu, device.stream))
        self._status = self._launcher.status

    def supports(self, kernel: str, dtype: np.dtype) -> bool:
        return kernel in LOWERINGS and KERNELS[kernel].runs_on("cuda", dtype)

    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        # A fault is found later, so it is blamed on the node that the output was made for.
        first = outs[0] if outs else None
        label = None if first is None else getattr(first.buffer, "label", None)
        with self._status.locked():
            self._launcher.run([Launch(kernel, outs, ins, params, label or "")])

    def scratch_bytes(self, launch: Launch) -> int:
        return self._launcher.lower(launch).scratch_bytes

    def replay(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> Replay:
        return GraphReplay(self._launcher, launches, counters)

    def commit(self, launches: Sequence[Launch], counters: Sequence[Counter] = ()) -> None:
        with self._status.one_pass():
            self._status.raise_fault()
            self._launcher.run(launches)
            self._status.raise_fault()
            for counter in counters:
                counter.cell.value += 1

    def provenance(self) -> dict[str, Any]:
        gpu = self._gpu
        facts = {"engine": self.name, "device": gpu.name, "isa": f"sm_{gpu.arch}", "threads": None}
        return facts | {"portable_bits": True}

    def one_pass(self) -> AbstractContextManager[None]:
        return self._status.one_pass()

    def synchronize(self) -> None:
        with self._status.locked():
            if self._status.unchecked:
                self._status.raise_fault()  # reading the word waits for the stream
            else:
                self.memory.device.synchronize()

    def call(
        self,
        function: Callable[..., Sequence[Tensor]],
        ins: Sequence[Any],
        specs: Callable[[], Sequence[Spec]],
        label: str,
        keeps_inputs: bool = False,
    ) -> Sequence[Tensor]:
        with self.memory.device.activate():  # so that the function's work is in order with ours
            return function(self, *ins)
