"""What a graph knows of modules: where each one sits in its model, and whether it evaluates."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from graph.engines.watch import Watched


class Scope(Watched):
    """The place of one module or parameter. It refers to no module, so a graph keeps none alive."""

    __slots__ = ("_evaluating", "branches_on_mode", "flat", "holders", "mode_reads", "name")

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        """The one that the user gave, which stands in place of the path."""
        self.flat = False
        """As the root of a model it gives no paths, so each parameter keeps its short name."""
        self.holders: list[tuple[Scope, str]] = []
        """Each module that holds it, with its key there, in the order that they took it."""
        self.mode_reads = 0
        self.branches_on_mode = False
        """Its module's forward has read `training`, and a graph keeps the branch that it took."""
        self._evaluating = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has no watchers yet.
        return Scope, (), (None, {slot: getattr(self, slot) for slot in Scope.__slots__})

    @property
    def evaluating(self) -> bool:
        """True if the module's nodes evaluate even while their graph trains."""
        return self._evaluating

    @evaluating.setter
    def evaluating(self, flag: bool) -> None:
        if flag != self._evaluating:
            self._evaluating = flag
            self.changed()

    @property
    def in_a_graph(self) -> bool:
        return bool(self._watchers)

    def path(self) -> str:
        """Such as "layers.0.weight", through the first holder at each level. A root has none."""
        keys, scope, seen = [], self, {self}
        while not scope.name and scope.holders and scope.holders[0][0] not in seen:
            scope, key = scope.holders[0]
            keys.append(key)
            seen.add(scope)
        return "" if scope.flat else joined(scope.name or "", *reversed(keys))

    def state_dict_keys(self, below: tuple[Scope, ...] = ()) -> Iterator[str]:
        """Its key in the state dict of each root, once for each way that leads there."""
        holders = [(holder, key) for holder, key in self.holders if holder not in below]
        if not holders:
            yield ""
        for holder, key in holders:
            yield from (joined(start, key) for start in holder.state_dict_keys((*below, self)))


open_scope: ContextVar[Scope | None] = ContextVar("open_scope", default=None)
"""That of the innermost module whose method is running."""


def joined(*keys: str) -> str:
    return ".".join(filter(None, keys))
