"""The wgpu engine: WGSL kernels, on a GPU of any maker. Importing it does not need wgpu."""

from graph.engines.wgpu.engine import WgpuEngine

__all__ = ["WgpuEngine"]
