"""The `prefix` and `rename` of a load."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from graph.engines.errors import GraphError, listed

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


class Renamed(NamedTuple):
    keys: dict[str, str]
    """The file's keys, by the names that they stand for."""
    dropped: set[str]
    paired: set[str]
    """The keys that `rename` lists one by one."""


def renamed(keys: Collection[str], prefix: Any, rename: Any) -> Renamed:
    stripped = _without_prefix(keys, prefix)
    result = Renamed({}, set(), set())
    if isinstance(rename, Mapping):
        names = _by_table(stripped, rename)
        result.paired.update(key for name, key in stripped.items() if name in rename)
    elif rename is None or callable(rename):
        names = {name: name if rename is None else rename(name) for name in stripped}
    else:
        raise GraphError(f"rename must be a dict or a function, not {rename!r}")
    for old, key in stripped.items():
        if (new := names[old]) is None:
            result.dropped.add(key)
        elif not isinstance(new, str):
            raise GraphError(f"rename must give text or None, but gave {new!r} for {old!r}")
        elif result.keys.setdefault(new, key) != key:
            raise GraphError(f"rename gives {new!r} to both {result.keys[new]!r} and {key!r}")
    return result


def _without_prefix(keys: Collection[str], prefix: Any) -> dict[str, str]:
    """A key that loses its prefix takes the place of one that never had it."""
    if not isinstance(prefix, str):
        raise GraphError(f"prefix must be text, not {prefix!r}")
    inside = {key.removeprefix(prefix): key for key in keys if key.startswith(prefix)}
    if prefix and not inside:
        raise GraphError(f"no key starts with the prefix {prefix!r}: it has {listed(keys)}")
    return {key: key for key in keys if not key.startswith(prefix)} | inside


def _by_table(names: Collection[str], table: Mapping[Any, Any]) -> dict[str, Any]:
    """An entry renames one key, or a module with all that is in it. The longest one counts."""
    found, unused = {}, dict.fromkeys(table)
    for name in names:
        dots = [at for at, letter in enumerate(name) if letter == "."]
        starts = [name, *(name[:stop] for at in dots[::-1] for stop in (at + 1, at))]
        if (old := next((start for start in starts if start in table), None)) is None:
            found[name] = name
            continue
        unused.pop(old, None)
        new, rest = table[old], name.removeprefix(old)
        found[name] = (new + rest if new else rest.lstrip(".")) if isinstance(new, str) else new
    if unused:
        raise GraphError(f"rename lists {listed(unused)}, but its keys are {listed(names)}")
    return found
