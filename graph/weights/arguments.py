"""The arguments that `save` and `load` share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graph.compile.update.optimizers import Updaters
from graph.core.parameter_keys import Naming
from graph.engines.errors import GraphError
from graph.executor import Graph
from graph.optim import Optimizer
from graph.weights.header import OWN
from graph.weights.tensor_file import METADATA

Optimizers = Optimizer | Sequence[Optimizer] | None


def checked(what: str, path: Any, g: Any, opt: Optimizers) -> tuple[Path, list[Optimizer], Naming]:
    """The path, the optimizers, and the keys of all their parameters and the graph's."""
    if not isinstance(path, str | os.PathLike):
        raise GraphError(f"{what} takes a path and then a graph, but its path is {_kind(path)}")
    if not isinstance(g, Graph):
        raise GraphError(f"{what} takes the Graph that Builder.build returned, not {_kind(g)}")
    opts = [] if opt is None else Updaters(opt).members
    naming = g.keys.naming(g.schedule, [p for it in opts for p in it.params])
    if reserved := [key for key in naming.named if key.startswith(OWN) or key == METADATA]:
        raise GraphError(f"the name {reserved[0]!r} is reserved: rename that parameter")
    return Path(path), opts, naming


def _kind(item: Any) -> str:
    return f"of type {type(item).__name__}"
