"""Finds the modules and parameters among a module's attributes, and records their places."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from graph.core.parameter import Parameter
from graph.core.scope import Scope, joined
from graph.engines.errors import GraphError

COLLECTIONS = (list, tuple, deque, Mapping, set, frozenset)
Places = dict[tuple[str, Scope], None]
"""An ordered set of a module's members, each as its key and its scope."""


def find_members(module: object, module_class: type) -> list[tuple[str, Any]]:
    """Its modules and parameters, by key. One in a plain collection is left out if it is also an
    attribute or belongs to a submodule. A list such as `self.decayed = [self.head.weight]`
    therefore adds no key to the state dict."""
    kinds = module_class, Parameter
    found = [*_search(vars(module), kinds)]
    if all(key in vars(module) for key, _ in found):
        return found
    held = {id(module)}

    def hold(item: Any) -> None:
        if id(item) not in held:
            held.add(id(item))
            for _, part in _search(vars(item), kinds) if isinstance(item, module_class) else ():
                hold(part)

    # Attributes come first, then the modules in collections, and last the parameters there.
    ranked = sorted(found, key=lambda it: (it[0] not in vars(module), isinstance(it[1], Parameter)))
    kept = set()
    for key, item in ranked:
        if key in vars(module) or id(item) not in held:
            kept.add(key)
        hold(item)
    return [(key, item) for key, item in found if key in kept]


def _search(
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
                yield from _search(part, kinds, joined(key, str(index)), (*inside, id(item)))


def move_members(holder: Scope, places: Places, now: Places) -> None:
    """Tells each member that the holder has taken it or given it up, and updates `places`."""
    for key, scope in places.keys() - now.keys():
        scope.holders.remove((holder, key))
    for key, scope in now:
        if (key, scope) not in places and (holder, key) not in scope.holders:
            scope.holders.append((holder, key))
    places.clear()
    places.update(now)


def check_key(holder: object, key: Any) -> None:
    if not isinstance(key, str) or not key or "." in key:
        raise GraphError(f"a key is text with no dot, not {key!r}")
    if getattr(type(holder), key, None) is not None:
        raise GraphError(f"{type(holder).__name__} has its own {key!r}: choose another key")


def checked(holder: object, member: Any, kind: type) -> Any:
    if not isinstance(member, kind):
        raise GraphError(f"{type(holder).__name__} takes a {kind.__name__} here, not {member!r}")
    return member


def once_each(named: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for key, item in named:
        first.setdefault(id(item), (key, item))
    return [*first.values()]
