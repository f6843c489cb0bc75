"""Finds the modules and parameters among a module's attributes, and records their places."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from graph.core.scope import Scope, joined
from graph.engines.errors import GraphError

COLLECTIONS = (list, tuple, deque, Mapping, set, frozenset)
Places = dict[tuple[str, Scope], None]
"""An ordered set of a module's members, each as its key and its scope."""


def find_members(
    item: Any, kinds: tuple[type, ...], key: str = "", inside: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """The items of these kinds in lists, tuples and dicts of any nesting, with keys such as
    "layers.0". `inside` has the ids of the collections around `item`, which may hold itself."""
    if isinstance(item, kinds):
        yield key, item
    elif isinstance(item, set | frozenset):
        if any(isinstance(part, kinds) for part in item):
            raise GraphError(f"{key} is a set, which gives its members no keys: use a list or dict")
    elif isinstance(item, COLLECTIONS) and id(item) not in inside:
        parts: Iterable[Any] = item.items() if isinstance(item, Mapping) else enumerate(item)
        for index, part in parts:
            if isinstance(part, kinds + COLLECTIONS):
                yield from find_members(part, kinds, joined(key, str(index)), (*inside, id(item)))


def move_members(holder: Scope, before: Places, now: Places) -> None:
    """Tells each member that the holder has taken it or given it up."""
    for key, scope in before.keys() - now.keys():
        scope.holders.remove((holder, key))
    for key, scope in now:
        if (key, scope) not in before:
            scope.holders.append((holder, key))
