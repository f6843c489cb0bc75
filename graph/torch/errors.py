"""What goes wrong between PyTorch and a graph."""

from __future__ import annotations

from graph.engines.errors import GraphError


class FallbackWarning(UserWarning):
    """An op of the model runs in PyTorch, and not on our kernels."""


class TracingWarning(UserWarning):
    """The function does something in Python that a compiled step does not repeat."""


class Unsupported(GraphError):
    """A rule cannot honour a call. The lowering goes on to its decomposition, or falls back."""


class Refused(GraphError):
    """The function cannot be compiled. The message has the op, the user's line and the way out."""


class ValueDependent(Refused):
    """Python control flow, or a shape, depends on what a tensor holds."""
