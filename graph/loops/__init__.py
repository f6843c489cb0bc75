"""`scan`: a loop whose body is traced once."""

from graph.loops.tracing import scan

__all__ = ["scan"]
