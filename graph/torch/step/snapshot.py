"""Facts about Python objects that a step relies on. They are checked in C, at every call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from graph.engines import _kernels

_ENTRY, _ATTRIBUTE, _CONTENTS, _RESULT, _MEMORY = range(5)


class Fact(NamedTuple):
    """A guard: it holds while something is the same object as when the snapshot was taken."""

    kind: int
    owner: Any
    key: Any
    what: str
    """What the user would call the thing, for when it has changed."""


def entry(holder: dict[Any, Any], key: Any, what: str = "") -> Fact:
    """One value of a dict, or its absence."""
    return Fact(_ENTRY, holder, key, what)


def attribute(owner: Any, name: str, what: str = "") -> Fact:
    return Fact(_ATTRIBUTE, owner, name, what)


def contents(holder: dict[Any, Any] | list[Any], what: str = "") -> Fact:
    """All the keys and values of a dict, or all the items of a list."""
    return Fact(_CONTENTS, holder, None, what)


def result(function: Callable[[], Any], what: str = "") -> Fact:
    return Fact(_RESULT, function, None, what)


def memory(t: torch.Tensor, what: str = "") -> Fact:
    """The address, device, dtype, shape and strides of a tensor."""
    return Fact(_MEMORY, t, None, what)


def snapshot(facts: Iterable[Fact]) -> Callable[[], Fact | None]:
    """A function that gives the first of the facts that no longer holds."""
    return _kernels.Snapshot(tuple(facts)).broken


def not_taken() -> bool:
    """In place of a snapshot that has yet to be taken: it always reports a change."""
    return True
