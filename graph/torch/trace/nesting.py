"""Takes tensors out of whatever holds them, and puts others in their places."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from graph.engines.errors import GraphError

_OPAQUE = (torch.nn.Module, torch.optim.Optimizer, type, FunctionType, MethodType, ModuleType)
_PLAIN = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    np.generic,
    torch.dtype,
    torch.device,
    slice,
    range,
)
IsLeaf = Callable[[Any], bool]


class Nesting:
    """All of an object but its leaves. Equal nestings make the same object from the same leaves."""

    def build(self, leaves: Iterator[Any]) -> Any:
        return next(leaves)


LEAF = Nesting()


@dataclass(slots=True)
class _Fixed(Nesting):
    item: Any

    def build(self, leaves: Iterator[Any]) -> Any:
        return self.item

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, _Fixed) or type(self.item) is not type(other.item):
            return False
        return self.item is other.item or (
            isinstance(self.item, _PLAIN) and self.item == other.item
        )


@dataclass(slots=True)
class _Container(Nesting):
    """A tuple, a list, a dict, or any other class that is registered with PyTorch's pytree."""

    unflatten: Callable[[list[Any], Any], Any]
    context: Any
    children: list[Nesting]

    def build(self, leaves: Iterator[Any]) -> Any:
        return self.unflatten([child.build(leaves) for child in self.children], self.context)


@dataclass(slots=True)
class _Object(Nesting):
    """Any other object with tensors in it, such as a dataclass, a distribution or a cache."""

    kind: type
    attributes: dict[str, Nesting]
    items: Nesting | None
    """Its contents, if it is also a dict or a list."""

    def build(self, leaves: Iterator[Any]) -> Any:
        made: Any = self.kind.__new__(self.kind)  # type: ignore[call-overload]
        for name, child in self.attributes.items():
            object.__setattr__(made, name, child.build(leaves))
        if self.items is not None:
            (made.update if isinstance(made, dict) else made.extend)(self.items.build(leaves))
        return made


def is_argument(item: Any) -> bool:
    """Whether it is an input of the compiled function, and not a part of what is traced."""
    if isinstance(item, np.ndarray):
        raise GraphError(
            "an argument is a NumPy array, whose values would be read only once, when the "
            "function is traced: pass torch.from_numpy(array)"
        )
    return isinstance(item, torch.Tensor | float | np.floating)


def flatten(item: Any, is_leaf: IsLeaf = is_argument) -> tuple[list[Any], Nesting]:
    leaves: list[Any] = []
    return leaves, _flatten(item, is_leaf, leaves, ())


def _flatten(item: Any, is_leaf: IsLeaf, leaves: list[Any], outer: tuple[int, ...]) -> Nesting:
    if is_leaf(item):
        leaves.append(item)
        return LEAF
    if item is None or isinstance(item, _PLAIN + _OPAQUE) or id(item) in outer:
        return _Fixed(item)
    outer = (*outer, id(item))
    if type(item) is torch.Size:
        return _Container(_as_size, None, [_flatten(it, is_leaf, leaves, outer) for it in item])
    if (node := pytree.SUPPORTED_NODES.get(pytree._get_node_type(item))) is not None:
        items, context = node.flatten_fn(item)
        children = [_flatten(it, is_leaf, leaves, outer) for it in items]
        return _Container(node.unflatten_fn, copy.copy(context), children)
    if not _holds_traced(item, is_leaf, set()):
        return _Fixed(item)
    attributes = {n: _flatten(it, is_leaf, leaves, outer) for n, it in _attributes(item).items()}
    contents = _contents(item)
    items = None if contents is None else _flatten(contents, is_leaf, leaves, outer)
    return _Object(type(item), attributes, items)


def _as_size(sizes: list[Any], _: Any) -> torch.Size:
    return torch.Size(sizes)


def _attributes(item: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(item)  # type: ignore[attr-defined]
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def _contents(item: Any) -> dict[Any, Any] | list[Any] | None:
    return dict(item) if isinstance(item, dict) else list(item) if isinstance(item, list) else None


def _holds_traced(item: Any, is_leaf: IsLeaf, seen: set[int]) -> bool:
    """An object with only plain numbers in it, such as a configuration, is never taken apart."""
    if isinstance(item, (*_PLAIN, *_OPAQUE, np.ndarray)) or id(item) in seen:
        return False
    if is_leaf(item):
        return True
    seen.add(id(item))
    held = [*item.values()] if isinstance(item, dict) else []
    held += item if isinstance(item, list | tuple) else ()
    if hasattr(item, "__dict__") or hasattr(item, "__slots__"):
        held += _attributes(item).values()
    return any(_holds_traced(it, is_leaf, seen) for it in held)
