"""Finds the blocks that a custom node keeps, and says where each came from."""

from __future__ import annotations

import dis
import types
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from arena import Arena, Block, format_size
from arena.diagnostics.sites import named, shortened
from graph.core.node import Node
from graph.core.saver import Saver
from graph.core.value import Value
from graph.engines.base import Engine

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_NOT_THE_NODES = (type, types.ModuleType, Arena, Engine, Node, Saver, Value)


class Kept(NamedTuple):
    path: str
    """An expression that reaches it, such as "self.cache['x'][0]"."""
    block: Block


def kept_blocks(node: Node, arena: Arena) -> list[Kept]:
    """Each block, alive or dead, that the node's fields or its methods' variables lead to."""
    pending = deque(_roots(node))
    seen: dict[int, Any] = {}  # holds each object, so that no other can take its id
    found: dict[Block, Kept] = {}
    while pending:
        path, item = pending.popleft()
        # A proxy keeps nothing, and a dead one raises at any question.
        if type(item) in weakref.ProxyTypes or isinstance(item, _NOT_THE_NODES) or id(item) in seen:
            continue
        seen[id(item)] = item
        if (block := arena.block_of(item)) is not None:
            found.setdefault(block, Kept(path, block))
        else:
            pending.extend(_parts(path, item))
    return list(found.values())


def origin(block: Block, arena: Arena) -> str:
    label, site, *_ = named(arena, block._label_number)
    who = f" by {label}" if label else ""
    where = f" at {shortened(site)}" if site else ""
    size = format_size(block.nbytes)
    return f"{size} allocated{who}{where}" if who or where else f"{size} with no label"


def _roots(node: Node) -> Iterator[tuple[str, Any]]:
    yield from _fields("self", node)
    for kind in type(node).__mro__:
        if kind in Node.__mro__:
            continue
        for name, member in vars(kind).items():
            if not name.startswith("__"):
                yield f"{kind.__name__}.{name}", member
            if type(member) is types.FunctionType:
                for used in _globals_read(member.__code__):
                    if used in member.__globals__:
                        yield f"the global {used}", member.__globals__[used]


@lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> list[str]:
    names = [it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_GLOBAL"]
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return names + [name for nested in inner for name in _globals_read(nested)]


def _parts(path: str, item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, dict | types.MappingProxyType):
        yield from _entries(path, item)
    elif isinstance(item, list | tuple | deque | set | frozenset):
        yield from _entries(path, dict(enumerate(item)))
    elif isinstance(item, np.ndarray) and item.dtype == object:
        yield from _entries(f"{path}.flat", dict(enumerate(item.flat)))
    elif isinstance(item, types.FunctionType):
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or ()):
            with suppress(ValueError):  # the variable is not bound yet
                yield f"{path} (its closure's {name})", cell.cell_contents
        yield f"{path}.__defaults__", item.__defaults__
        yield f"{path}.__kwdefaults__", item.__kwdefaults__
    elif isinstance(item, types.MethodType | types.BuiltinMethodType):
        yield f"{path}.__self__", item.__self__
        yield path, getattr(item, "__func__", None)
    elif isinstance(item, partial):
        yield from (
            (f"{path}.{name}", getattr(item, name)) for name in ("func", "args", "keywords")
        )
    # A graph or a step leads to every node's saves, and those are not this node's to answer for.
    if not type(item).__module__.startswith("graph."):
        yield from _fields(path, item)


def _entries(path: str, entries: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in list(entries.items()):
        if type(value) not in _PLAIN:
            yield f"{path}[{key!r}]", value


def _fields(path: str, item: Any) -> Iterator[tuple[str, Any]]:
    """Reads storage alone: a property or a __getattr__ could run anything."""
    with suppress(AttributeError):
        for name, value in list(object.__getattribute__(item, "__dict__").items()):
            yield f"{path}.{name}", value
    for kind in type(item).__mro__:
        if "__slots__" in vars(kind):
            for name, member in vars(kind).items():
                if isinstance(member, types.MemberDescriptorType):
                    with suppress(AttributeError):
                        yield f"{path}.{name}", member.__get__(item)
