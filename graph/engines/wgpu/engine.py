"""The engine that runs the kernels of shaders/, in order on its device's queue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from arena import Arena
from arena.devices import device_of
from arena.devices.wgpu import WgpuDevice
from graph.engines.dtypes import FLOAT32, FLOAT64
from graph.engines.errors import GraphError
from graph.engines.gpu.queued import Batch, QueuedEngine
from graph.engines.kernels import KERNELS
from graph.engines.launch import Launch
from graph.engines.wgpu.launcher import Launcher
from graph.engines.wgpu.launches import LOWERINGS
from graph.engines.wgpu.templates import template_of


class WgpuEngine(QueuedEngine):
    """WGSL has no float64. The primitives but matmul compute it in software, for the few numbers
    that a float32 model keeps in it, such as an optimizer's options."""

    name = "wgpu"
    device = "wgpu"
    widest_float = FLOAT32

    def __init__(self, arena: Arena) -> None:
        device = device_of(arena)
        if not isinstance(device, WgpuDevice):
            raise GraphError(f"the wgpu engine needs an Arena(device='wgpu'), not {arena!r}")
        super().__init__(arena)
        self._adapter = device.adapter
        self._launcher = Launcher(self.memory, device, self.status)

    def supports(self, kernel: str, dtype: np.dtype) -> bool:
        if kernel not in LOWERINGS or not KERNELS[kernel].runs_on("wgpu", dtype):
            return False
        return dtype != FLOAT64 or KERNELS[kernel].primitive or KERNELS[kernel].dtypes == {FLOAT64}

    def prepare(self, launches: Sequence[Launch], reused: bool) -> Batch:
        return self._launcher.prepare(launches)

    def scratch_bytes(self, launch: Launch) -> int:
        return template_of(launch, self._adapter.limits).scratch_bytes

    def provenance(self) -> dict[str, Any]:
        adapter = self._adapter
        facts = {"engine": self.name, "device": adapter.name, "isa": adapter.backend}
        return facts | {"threads": None, "portable_bits": False, "software": adapter.software}
