"""Engines hold the data and run the kernels; nothing above this layer touches either."""

from __future__ import annotations

from graph.engines.base import Engine
from graph.engines.native import NativeEngine
from graph.engines.numpy import NumpyEngine

ENGINES: dict[str, type[Engine]] = {"native": NativeEngine, "numpy": NumpyEngine}
