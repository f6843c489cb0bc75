"""The CUDA engine. Importing it needs neither CuPy nor a GPU.

Every sum has the CPU's order, so the kernels use no atomics and no tensor cores, and never split a
product's inner axis. They were tuned for an H100 from their SASS and their grids, and not by
timings. An elementwise program is compiled when it is first met. A new constant compiles nothing,
and a new size does so only if it changes the rank, the alignment or a tile.
"""

from graph.engines.cuda.engine import CudaEngine

__all__ = ["CudaEngine"]
