"""The compiled step, which `Graph.compile` returns."""

from graph.compile.step.step import Step

__all__ = ["Step"]
