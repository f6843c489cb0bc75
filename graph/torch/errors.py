"""What goes wrong between PyTorch and a graph."""

from __future__ import annotations

from graph.engines.errors import GraphError, warn_user


class FallbackWarning(UserWarning):
    """An op of the model runs in PyTorch, and not on our kernels."""


class TracingWarning(UserWarning):
    """The function does something in Python that a compiled step does not repeat, or the step
    keeps being compiled again."""


class Unsupported(GraphError):
    """A rule cannot honour a call. The lowering goes on to its decomposition, or falls back."""


class Refused(GraphError):
    """The function cannot be compiled. The message has the op, the user's line and the way out."""


class ValueDependent(Refused):
    """Python control flow, or a shape, depends on what a tensor holds."""


def warn_of_fallbacks(reasons: dict[str, str], reported: set[str]) -> None:
    """`reasons` says, by op and line, why each runs in PyTorch. Those that are not yet in
    `reported` get one warning, and are added to it."""
    if new := [it for it in reasons if it not in reported]:
        warn_user("\n".join(f"{it} runs in PyTorch: {reasons[it]}" for it in new), FallbackWarning)
        reported.update(new)
