"""Runs a module's methods in its scope, so that the values which they make follow its mode and
carry its path. It also notes the attributes that they read, since a graph keeps what those were."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from graph.core.parameter import Parameter
from graph.core.scope import Scope, open_scope
from graph.core.value import Value

_PLAIN = int, float, str, type(None)


class _Call:
    """The attributes that the outermost running method has read and assigned. Each has the `_token`
    of its value."""

    def __init__(self) -> None:
        self.read: dict[tuple[Scope, str], object] = {}
        self.assigned: dict[tuple[Scope, str], object] = {}

    def end(self, made_values: bool) -> None:
        """A method that made values leaves a record of what it read, which graphs check. Any other
        method only changed options, as an assignment from outside would."""
        if not made_values:
            for (scope, name), token in self.assigned.items():
                _assign(scope, name, token)
            return
        for (scope, name), token in self.read.items():
            scope.read.add((name, scope.attributes.setdefault(name, token)))
        for scope, name in self.assigned:  # a counter or a cache of the module's own
            scope.attributes.pop(name, None)


_open_call: ContextVar[_Call | None] = ContextVar("open_call", default=None)


def scope_methods(cls: type) -> None:
    """Has the public methods of a class run in its scope. Private ones are called from those."""
    for name, item in [*vars(cls).items()]:
        if inspect.isfunction(item) and (name[0] != "_" or name in ("__init__", "__call__")):
            setattr(cls, name, in_scope(item, name))


def in_scope(method: Callable[..., Any], name: str = "__call__") -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope, outer, result = self._module_scope, _open_call.get(), None
        call, reads = outer or _Call(), scope.mode_reads
        tokens = open_scope.set(scope), _open_call.set(call)
        try:
            result = method(self, *args, **kwargs)
        finally:
            open_scope.reset(tokens[0])
            _open_call.reset(tokens[1])
            if outer is None:
                call.end(name in ("__call__", "forward") or _has_node(result))
        if name in ("__call__", "forward") and scope.mode_reads != reads:
            scope.branches_on_mode = True
        if name in ("__init__", "__call__"):  # they may fill a list, which no assignment reveals
            self._find_members()
        return result

    return scoped


def note_read(scope: Scope, name: str, item: Any) -> None:
    if (call := _open_call.get()) is not None and name != "name":  # that is only a label
        call.read.setdefault((scope, name), _token(item))


def note_assignment(scope: Scope, name: str, item: Any) -> None:
    if (call := _open_call.get()) is not None:
        call.assigned[scope, name] = _token(item)
    else:
        _assign(scope, name, _token(item))


def _assign(scope: Scope, name: str, token: object) -> None:
    if scope.attributes.get(name, token) != token:
        scope.attributes[name] = token
        scope.changed()


def _token(item: Any) -> object:
    """A stand-in by which an attribute's values are compared. Numbers and text compare by value,
    and all else by identity. It holds no reference to a module or a parameter."""
    if isinstance(item, tuple):
        return tuple(map(_token, item))
    if isinstance(item, _PLAIN):
        return repr(float(item)) if isinstance(item, float) else item  # NaN must equal itself
    if isinstance(item, Parameter):
        return item.place
    return (
        item._module_scope
        if hasattr(type(item), "_module_scope")
        else (type(item).__name__, id(item))
    )


def _has_node(result: Any) -> bool:
    if isinstance(result, tuple | list | Mapping):
        return any(map(_has_node, result.values() if isinstance(result, Mapping) else result))
    return isinstance(result, Value) and result.op is not None
