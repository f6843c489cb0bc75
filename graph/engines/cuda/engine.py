"""The engine that runs the kernels of csrc/cuda, in order on its arena's stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from arena import Arena
from arena.devices import device_of
from arena.devices.cuda import CudaDevice
from graph.engines.cuda.driver import Stream, gpu_of
from graph.engines.cuda.launcher import Launcher
from graph.engines.cuda.launches import LOWERINGS
from graph.engines.errors import GraphError
from graph.engines.gpu.queued import Batch, QueuedEngine
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch


class CudaEngine(QueuedEngine):
    name = "cuda"
    device = "cuda"

    def __init__(self, arena: Arena) -> None:
        device = device_of(arena)
        if not isinstance(device, CudaDevice):
            raise GraphError(f"the cuda engine needs an Arena(device='cuda'), not {arena!r}")
        if missing := device.missing_for_engine():
            raise GraphError(f"the cuda engine needs {missing}")
        super().__init__(arena)
        self._gpu = gpu_of(device.driver, device.context)
        self._launcher = Launcher(self.memory, Stream(self._gpu, device.stream), self.status)

    def supports(self, kernel: str, dtype: np.dtype) -> bool:
        return kernel in LOWERINGS and KERNELS[kernel].runs_on("cuda", dtype)

    def prepare(self, launches: Sequence[Launch], reused: bool) -> Batch:
        return self._launcher.prepare(launches, reused)

    def scratch_bytes(self, launch: Launch) -> int:
        return self._launcher.lower(launch).scratch_bytes

    def provenance(self) -> dict[str, Any]:
        gpu = self._gpu
        facts = {"engine": self.name, "device": gpu.name, "isa": f"sm_{gpu.arch}", "threads": None}
        return facts | {"portable_bits": True}
