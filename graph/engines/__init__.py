"""Engines hold the data and run the kernels; nothing above this layer touches either."""

from __future__ import annotations

from functools import cache
from typing import Any

from arena import Arena
from graph.engines import runs
from graph.engines.base import Engine
from graph.engines.cuda import CudaEngine
from graph.engines.native import NativeEngine, cpu_provenance
from graph.engines.numpy import NumpyEngine
from graph.engines.runs import observing as observing
from graph.engines.wgpu import WgpuEngine

ENGINES: dict[str, type[Engine]] = {
    "native": NativeEngine,
    "numpy": NumpyEngine,
    "cuda": CudaEngine,
    "wgpu": WgpuEngine,
}


@cache
def default_engine() -> Engine:
    """The engine for work on parameters that no graph has used yet."""
    return NativeEngine(Arena())


def provenance() -> dict[str, Any]:
    """The `engine`, `device`, `isa`, `threads` and `portable_bits` of the engine that ran last, in
    any thread; before that, what the native engine would use. Graphs and steps have their own."""
    return dict(runs.latest or cpu_provenance())
