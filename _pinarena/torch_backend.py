"""What `torch.compile(backend="pinarena")` loads."""

from _pinarena.conflicts import explaining

with explaining("arena", "graph"):
    from graph.torch.backend import compile_graph

__all__ = ["compile_graph"]
