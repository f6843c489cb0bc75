"""The plain NumPy engine: slow, and the reference that the others are checked against."""

from graph.engines.numpy.engine import NumpyEngine

__all__ = ["NumpyEngine"]
