"""The native engine, which runs the C kernels on the CPU, and the settings of those kernels."""

from graph.engines.native.engine import HAS_FMA, NativeEngine, cpu_provenance, watches_launches

__all__ = ["HAS_FMA", "NativeEngine", "cpu_provenance", "watches_launches"]
