"""What a graph knows of modules: where each one sits in its model, whether it evaluates, and which
of its attributes went into the graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from graph.engines.errors import GraphError, warn_user
from graph.engines.watch import Watched


class Scope(Watched):
    """The place of one module or parameter. It refers to no module, so a graph keeps none alive."""

    __slots__ = (
        "_evaluating",
        "attributes",
        "branches_on_mode",
        "flat",
        "holders",
        "kind",
        "mode_reads",
        "name",
        "read",
    )

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        """The name that the user gave, which stands in place of the path."""
        self.kind = ""
        """The name of its module's class."""
        self.flat = False
        """As the root of a model it gives no paths, so each parameter keeps its short name."""
        self.holders: list[tuple[Scope, str]] = []
        """Each module that holds it, with its key there, in the order that they took it."""
        self.mode_reads = 0
        self.branches_on_mode = False
        """Its module's forward has read `training`, and a graph keeps the branch that it took."""
        self.attributes: dict[str, object] = {}
        """For each attribute that was read while values were made, a token for what it is now."""
        self.read: set[tuple[str, object]] = set()
        """Each name and token that was ever read."""
        self._evaluating = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no watchers, and no holders until their copies take it."""
        slots = {slot: getattr(self, slot) for slot in Scope.__slots__ if slot != "holders"}
        return Scope, (), (None, slots)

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

    def check_attributes(self, built_with: dict[str, object]) -> None:
        """Tells of a change that a graph cannot follow. If the module has been called since, the
        change may be meant for another graph, and so it is only a warning, given once."""
        for name, old in [*built_with.items()]:
            if (new := self.attributes.get(name, old)) == old:
                continue
            message = (
                f"{joined(self.path() or self.kind, name)} was changed after this graph was built, "
                "and the graph keeps what it was: call the module again and build a new graph"
            )
            # A class in the style of release 0.1 was always free to change its attributes.
            if (name, new) not in self.read and not self.flat:
                raise GraphError(f"{message}, or set it back")
            del built_with[name]
            warn_user(message, UserWarning)


open_scope: ContextVar[Scope | None] = ContextVar("open_scope", default=None)
"""The scope of the innermost module whose method is running."""


def with_holders(scopes: Iterable[Scope]) -> list[Scope]:
    """These scopes, and all that hold them at any level."""
    found = dict.fromkeys(scopes)
    pending = [*found]
    while pending:
        for holder, _ in pending.pop().holders:
            if holder not in found:
                found[holder] = None
                pending.append(holder)
    return [*found]


def joined(*keys: str) -> str:
    return ".".join(filter(None, keys))
