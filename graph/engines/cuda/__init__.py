"""The CUDA engine. Importing it needs neither CuPy nor a GPU."""

from graph.engines.cuda.engine import CudaEngine

__all__ = ["CudaEngine"]
