"""Turns writes in place, and through views, into calls that give new values.

A write to a view gives its root a new value. The views of that root are then out of date, and each
is taken again from the new root when it is next read. As in autograd, the history of a write goes
only as far as the view's base, which is the root unless something between them is detached.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from graph.torch.ir.program import OVERWRITE, WRITE_VIEW, Call, Place, Var, View
from graph.torch.ir.schemas import aten

_DETACH = aten.detach.default
PICK = aten.index.Tensor
"""As the op of a `View`, it selects at an index that only a run will tell."""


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
    in_place: bool = False
    """Its source is the same tensor object, as that was before an op such as `unsqueeze_`."""

    @property
    def root(self) -> Alias:
        return self.lineage()[-1]

    @property
    def base(self) -> Alias:
        return next(it for it in self.lineage() if it.detached or it.source is None)

    def lineage(self) -> list[Alias]:
        """Itself, its source, and so on to the root."""
        chain = [self]
        while chain[-1].source is not None:
            chain.append(chain[-1].source)
        return chain

    def views_from(self, whole: Alias) -> list[View]:
        """The views that lead here from one of its lineage. Detaching moves no element and is left
        out, which matters since PyTorch detaches whatever a function such as `zeros` makes."""
        chain = self.lineage()
        views = [it.view for it in reversed(chain[: chain.index(whole)])]
        return [it for it in views if it is not None and it.op is not _DETACH]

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
        for it in alias.lineage()[::-1] if alias.writes_seen != alias.memory.writes else ():
            if it.writes_seen != it.memory.writes:
                var = self._view_again(it)
                it.var = self.unseen_by_autograd(it.var, var) if it.detached else var
                it.writes_seen = it.memory.writes
        return alias.var

    def write(self, alias: Alias, value: Var, tracked: bool) -> None:
        """`tracked` says whether autograd records the write."""
        base, root = alias.base, alias.root
        self.read(alias)
        self.writes.append((root, root.var))
        root.writes_seen = root.memory.writes = root.memory.writes + 1
        if tracked:
            base.var = self._with(base, alias, value, tracked)
        if not tracked or base.views_from(root):
            root.var = self.unseen_by_autograd(root.var, self._with(root, alias, value, False))
        elif base is not root:
            root.var = self.unseen_by_autograd(root.var, base.var)
            base.writes_seen = root.writes_seen

    def unseen_by_autograd(self, old: Var, value: Var) -> Var:
        """`value`, with the history of `old`."""
        if old.requires_grad:
            return self.emit(OVERWRITE, {"x": old, "value": value}, old, True)
        return self.emit(_DETACH, {"self": value}, value, False) if value.requires_grad else value

    def _with(self, whole: Alias, part: Alias, value: Var, tracked: bool) -> Var:
        """`whole`, with `value` in its `part`. It takes all the views between them at once, since
        one that repeats elements could not say which of their values is the new one."""
        if not (views := part.views_from(whole)):
            return value
        grad = tracked and (whole.var.requires_grad or value.requires_grad)
        if not any(view.op is PICK for view in views):
            args = {"x": whole.var, "values": [value], "views": [views]}
            return self.emit(WRITE_VIEW, args, whole.var, grad)
        picked: Any = next(it for it in part.lineage() if it.view and it.view.op is PICK)
        source, values = picked.source, self._with(picked, part, value, tracked)
        args = picked.view.args_for(source.var) | {"values": values, "accumulate": False}
        changed = self.emit(aten.index_put.default, args, source.var, grad)
        return self._with(whole, source, changed, tracked)

    def _view_again(self, alias: Alias) -> Var:
        source, view = alias.source, alias.view
        assert source is not None and view is not None
        likes = [source.var] if view.op is _DETACH else alias.siblings  # `out=` may resize a root
        results = [Var(it.shape, it.dtype) for it in likes]
        results[view.position].requires_grad = source.var.requires_grad and not alias.detached
        self.calls.append(Call(view.op, view.args_for(source.var), results, self.place))
        return results[view.position]
