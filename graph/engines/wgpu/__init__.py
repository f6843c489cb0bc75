"""The wgpu engine: WGSL kernels, on a GPU of any maker. Importing it does not need wgpu.

WGSL has only 32-bit numbers, but tensors lie in memory as they do on the CPU. An int64 is two
words, with all 64 bits of its arithmetic, and a bool or a bfloat16 is part of a word. Python floats
are float32. A float64 input, parameter, constant array or matmul is an error, but other float64
values inside a graph, such as a rotary table, are computed in software.

The elementwise formulas use none of a driver's functions, which can be thousands of ULPs off, and
they keep subnormals where the driver would flush them. Sums are left to the driver. It may fuse a
multiply-add, and may flush a subnormal inside a matmul, attention or another fused kernel. Softmax
and batch norm add in float32, where the CPU adds in float64.

Attention skips the scores that the causal order hides, but not those that a mask hides.
"""

from graph.engines.wgpu.engine import WgpuEngine

__all__ = ["WgpuEngine"]
