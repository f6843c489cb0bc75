"""A graph executor whose nodes save for backward through pins on an arena."""

try:
    from graph import nn, old_modules, ops, optim
    from graph.builder import Builder, checkpoint
    from graph.compile.plan import BudgetError
    from graph.compile.step import Step
    from graph.core.node import Node
    from graph.core.parameter import Parameter
    from graph.core.saver import Saver
    from graph.core.value import Value
    from graph.engines import provenance
    from graph.engines.errors import GraphError
    from graph.engines.native.denormals import flush_denormals
    from graph.engines.native.settings import get_num_threads, set_num_threads
    from graph.executor import Graph
    from graph.loops import scan
    from graph.weights import Loaded, load, save
except Exception:
    from _pinarena.conflicts import raise_if_taken

    raise_if_taken("arena", "graph")
    raise

old_modules.install()

__all__ = [
    "BudgetError",
    "Builder",
    "Graph",
    "GraphError",
    "Loaded",
    "Node",
    "Parameter",
    "Saver",
    "Step",
    "Value",
    "checkpoint",
    "flush_denormals",
    "get_num_threads",
    "load",
    "nn",
    "ops",
    "optim",
    "provenance",
    "save",
    "scan",
    "set_num_threads",
]
