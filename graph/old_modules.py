"""Stands in for the modules of release 0.1 that are gone, since its pickles name them.

A pickle names a function or a class by its module, so a model that holds `ops.gelu` as an attribute
imports `graph.ops.activations`. Python asks the finder here only when no file has that name.
"""

from __future__ import annotations

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from graph.core.old_pickles import OldOp
from graph.optim.old_pickles import Group

_GONE = {
    "graph": "param_groups",
    "graph.engines": "denormals settings",
    "graph.ops": (
        "activations attentions batch_norms casts comparisons convolutions dropouts embeddings "
        "groups joins likelihoods norms pointwise_losses powers reductions rotations slices "
        "softmaxes views windows"
    ),
    "graph.verify": "differences pytorch rounding rows schedules subjects tapes",
}


def _attribute(package: str, name: str) -> Any:
    """A public name is the package's own, and any other class of an op's module is an op."""
    public = sys.modules["graph" if package == "graph.engines" else package]
    if name[0] != "_" and hasattr(public, name):
        return getattr(public, name)
    if (package, name) == ("graph", "Group"):
        return Group
    if package == "graph.ops" and name.removeprefix("_")[:1].isupper():
        return type(name, (OldOp,), {})
    raise AttributeError(name)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        if module not in _GONE.get(package, "").split():
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_attribute, module.__name__.rpartition(".")[0])


def install() -> None:
    sys.meta_path.append(_Finder())
