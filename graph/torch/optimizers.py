"""Ties an optimizer of PyTorch's to one of ours, which does its work inside the replay."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from graph.engines.errors import GraphError
from graph.optim.groups import Group
from graph.torch import snapshot
from graph.torch.memory import Borrowed, Memory
from graph.torch.optimizers_foreign import HandOver
from graph.torch.optimizers_state import MIRRORS, Mirror
from graph.torch.snapshot import Fact

_PYTORCH = os.path.dirname(torch.__file__) + os.sep
_METHODS = "step", "_init_group"
Layout = tuple[type[Mirror] | None, list[list[Borrowed]]]
"""Our optimizer that can stand in for PyTorch's, if there is one, and each group's parameters."""


def as_optimizers(given: Any) -> list[Any]:
    optimizers = [] if given is None else [*given] if isinstance(given, list | tuple) else [given]
    for it in optimizers:
        if not isinstance(it, torch.optim.Optimizer):
            raise GraphError(
                "optimizer must be an instance of torch.optim.Optimizer, or a list of them, "
                f"not {it if isinstance(it, type) else type(it)}"
            )
    if given is not None and not optimizers:
        raise GraphError("optimizer is an empty list: for a step that is forward only, pass None")
    return optimizers


def parameters_of(optimizers: Sequence[Any]) -> list[torch.Tensor]:
    return [t for it in optimizers for group in it.param_groups for t in group["params"]]


def layout_of(optimizers: Sequence[Any], memory: Memory) -> Layout:
    """A parameter that no graph can use is left out. It is an error only if a function uses it."""
    kind = _mirror_of(optimizers[0]) if len(optimizers) == 1 else None
    groups = [group["params"] for group in optimizers[0].param_groups]
    if kind is None:
        groups = [[*dict.fromkeys(parameters_of(optimizers))]]
    return kind, [[p for t in group if (p := memory.borrow(t)) is not None] for group in groups]


def _mirror_of(optimizer: Any) -> type[Mirror] | None:
    if any(_hooks_of(optimizer)) or any(it.get("differentiable") for it in optimizer.param_groups):
        return None
    if any(t._post_accumulate_grad_hooks for t in parameters_of([optimizer])):
        return None
    for kind, mirror in MIRRORS.items():
        if isinstance(optimizer, kind) and all(
            _unwrapped(getattr(optimizer, name)) is _unwrapped(getattr(kind, name))
            for name in _METHODS
        ):
            return mirror
    return None


def _hooks_of(optimizer: Any) -> list[dict[int, Any]]:
    own = [getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def _unwrapped(method: Any) -> Any:
    """A method without PyTorch's own wrappers, such as a scheduler's. Anyone else's stay."""
    while True:
        method = getattr(method, "__func__", method)
        code = getattr(method, "__code__", None)
        if not (code and code.co_filename.startswith(_PYTORCH) and hasattr(method, "__wrapped__")):
            return method
        method = method.__wrapped__


class Binding:
    """It lasts for as long as the layout does. Before each update, call `refresh` if `changed`
    says so, and then `prepare`."""

    def __init__(self, optimizers: list[Any], layout: Layout, max_grad_norm: float | None) -> None:
        self._optimizers, self._layout = optimizers, _identities(layout)
        kind, groups = layout
        self.parameters = [p for group in groups for p in group]
        self.ours: Mirror | HandOver = (
            HandOver(optimizers, self.parameters, max_grad_norm)
            if kind is None
            else kind(optimizers[0], groups, max_grad_norm)
        )
        self._options: list[_Options] = []
        self._tensors: list[torch.Tensor] = []
        self._has_grads: Callable[[], object] | None = None
        self.changed: Callable[[], object]
        self.refresh()

    def fits(self, layout: Layout) -> bool:
        return _identities(layout) == self._layout

    def refresh(self, provisionally: bool = False) -> None:
        """Takes on the groups and the state that the optimizer has now. If the layout has not been
        compared, that is only provisional, and `changed` goes on saying so."""
        self._tensors, self._has_grads = parameters_of(self._optimizers), None
        facts = [fact for it in self._optimizers for fact in _facts(it)]
        if isinstance(self.ours, Mirror):
            pairs = zip(self._optimizers[0].param_groups, self.ours.param_groups)
            self._options = [_Options(theirs, ours) for theirs, ours in pairs]
            for it in self._options:
                it.copy()
            facts += self.ours.borrow_state()
        self.changed = snapshot.perhaps if provisionally else snapshot.snapshot(facts)

    def prepare(self) -> None:
        """Copies the options that have changed, and does what `zero_grad` would."""
        for it in self._options:
            if it.read(it.theirs) != it.seen:
                it.copy()
        if self._has_grads is None or self._has_grads():
            for t in self._tensors:
                t.grad = None
            self._has_grads = self._has_grads or snapshot.snapshot(
                snapshot.attribute(t, "grad") for t in self._tensors
            )


def _identities(layout: Layout) -> object:
    return layout[0], [[*map(id, group)] for group in layout[1]]


def _facts(optimizer: Any) -> Iterator[Fact]:
    yield snapshot.attribute(optimizer, "param_groups")
    yield snapshot.contents(optimizer.param_groups)
    for group in optimizer.param_groups:
        yield snapshot.entry(group, "params")
        yield snapshot.entry(group, "differentiable")
        yield snapshot.entry(group, "fused")
        if isinstance(group["params"], list):
            yield snapshot.contents(group["params"])
    yield from map(snapshot.contents, _hooks_of(optimizer))
    yield from [snapshot.entry(vars(optimizer), name) for name in _METHODS]
    yield snapshot.attribute(type(optimizer), "step")


class _Options:
    """Copies the options of one group. Ours checks none, as PyTorch does not once they are set."""

    __slots__ = ("_names", "_ours", "read", "seen", "theirs")

    def __init__(self, theirs: dict[str, Any], ours: Group) -> None:
        self.theirs, self._ours = theirs, ours
        self._names = [name for name in ours if name != "params" and name in theirs]
        self.read = itemgetter(*self._names)
        self.seen: tuple[Any, ...] = (_UNSEEN,) * len(self._names)
        """What `read` gave, but for tensors and lists, which may change in place."""

    def copy(self) -> None:
        seen, changes = [*self.read(self.theirs)], {}
        for at, (name, old, new) in enumerate(zip(self._names, self.seen, seen)):
            if new is old:
                continue
            if type(new) is not float:
                seen[at] = new if _is_immutable(new) else _UNSEEN
                new = _plain(name, new, self._ours[name])
            changes[name] = new
        self._ours.assign(changes)
        self.seen = tuple(seen)


_UNSEEN = object()


def _is_immutable(option: Any) -> bool:
    items = option if type(option) is tuple else (option,)
    return all(isinstance(it, int | float | None) for it in items)


def _plain(name: str, option: Any, like: Any) -> Any:
    try:
        if isinstance(like, tuple):
            first, second = option
            return float(first), float(second)
        return bool(option) if isinstance(like, bool) else float(option)
    except (TypeError, ValueError, RuntimeError):
        raise GraphError(f"the optimizer's {name} is {option!r}, not one like {like!r}") from None
