"""Turns writes in place, and through views, into calls that give new values.

A write to a view goes up through its sources to the root. The other views of that root are then out
of date, and each is taken again from the new root when it is next read.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from graph.torch.program import OVERWRITE, WRITE_VIEW, Call, Place, Var, View


@dataclass(eq=False, slots=True)
class _Memory:
    writes: int = 0


@dataclass(eq=False, slots=True)
class Alias:
    """What one tensor object holds, and where its memory comes from."""

    var: Var
    source: Alias | None = None
    view: View | None = None
    """How it is taken from its source."""
    siblings: tuple[Var, ...] = ()
    """All the results of the call that made the view."""
    detached: bool = False
    """It shares its source's values, but not its history in autograd."""
    memory: _Memory = field(default_factory=_Memory)
    writes_seen: int = 0

    @property
    def root(self) -> Alias:
        return self if self.source is None else self.source.root

    def viewed(self, var: Var, view: View, detached: bool) -> Alias:
        siblings = (*var.call.results,) if var.call else (var,)
        return Alias(var, self, view, siblings, detached, self.memory, self.memory.writes)


class Aliases:
    """Reads and writes aliases, and appends to `calls` whatever that takes."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.place = Place()
        self.writes: list[tuple[Alias, Var]] = []
        """For each write, the root that it changed and what that held before."""

    def emit(self, op: Any, args: dict[str, Any], like: Var, requires_grad: bool) -> Var:
        result = Var(like.shape, like.dtype, requires_grad)
        self.calls.append(Call(op, args, [result], self.place))
        return result

    def read(self, alias: Alias) -> Var:
        if alias.writes_seen != alias.memory.writes:
            assert alias.source is not None
            source = self.read(alias.source)
            var = self._view_again(alias, source, source.requires_grad and not alias.detached)
            alias.var = self._unseen_by_autograd(alias.var, var) if alias.detached else var
            alias.writes_seen = alias.memory.writes
        return alias.var

    def write(self, alias: Alias, value: Var, tracked: bool) -> None:
        """`tracked` says whether autograd records the write."""
        chain = [alias]
        while chain[-1].source is not None:
            chain.append(chain[-1].source)
        self.read(alias)
        self.writes.append((chain[-1], chain[-1].var))
        alias.memory.writes += 1
        for it in chain:
            it.var = value if tracked else self._unseen_by_autograd(it.var, value)
            it.writes_seen = it.memory.writes
            if it.source is not None:
                tracked, old = tracked and not it.detached, it.source.var
                args = {"x": old, "value": value, "view": it.view}
                grad = tracked and (old.requires_grad or value.requires_grad)
                value = self.emit(WRITE_VIEW, args, old, grad)
                # Elements of a view may overlap, so only the root says what each holds now.
                it.writes_seen -= not it.detached

    def _view_again(self, alias: Alias, source: Var, requires_grad: bool) -> Var:
        view = alias.view
        assert view is not None
        results = [replace(it, requires_grad=requires_grad) for it in alias.siblings]
        self.calls.append(Call(view.op, view.args_for(source), results, self.place))
        return results[view.position]

    def _unseen_by_autograd(self, old: Var, value: Var) -> Var:
        if not (old.requires_grad or value.requires_grad):
            return value
        return self.emit(OVERWRITE, {"x": old, "value": value}, old, old.requires_grad)
