"""Runs a module's methods in its scope, so that the values which they make follow its mode and
carry its path."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from graph.core.scope import open_scope


def scope_methods(cls: type) -> None:
    """It leaves out the private ones, which are reached through the others."""
    for name, item in [*vars(cls).items()]:
        if inspect.isfunction(item) and (name[0] != "_" or name in ("__init__", "__call__")):
            setattr(cls, name, in_scope(item, name))


def in_scope(method: Callable[..., Any], name: str = "__call__") -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = self._module_scope
        token, reads = open_scope.set(scope), scope.mode_reads
        try:
            result = method(self, *args, **kwargs)
        finally:
            open_scope.reset(token)
        if name in ("__call__", "forward") and scope.mode_reads != reads:
            scope.branches_on_mode = True
        if name in ("__init__", "__call__"):  # they may fill a list, which no assignment reveals
            self._find_members()
        return result

    return scoped
