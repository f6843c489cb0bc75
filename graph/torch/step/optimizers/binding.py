"""Ties an optimizer of PyTorch's to one of ours, which does its work inside the replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from graph.engines.errors import GraphError
from graph.optim.groups import Group
from graph.torch.step import snapshot
from graph.torch.step.optimizers.hand_over import HandOver
from graph.torch.step.optimizers.mirror_list import MirrorList
from graph.torch.step.optimizers.mirrors import MIRRORS, Mirror, SparseAdam
from graph.torch.step.parameters import Borrowed, Memory
from graph.torch.step.snapshot import Fact
from graph.torch.trace.modules import PYTORCH_FOLDER

_METHODS = "step", "_init_group"
Layout = list[tuple[type[Mirror] | None, list[list[Borrowed]]]]
"""For each optimizer, ours that stands in for it, and each group's parameters. If they run their
own `step`, it has only None, with all the parameters in one group."""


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

    def borrowed(tensors: Iterable[torch.Tensor]) -> list[Borrowed]:
        return [p for t in tensors if (p := memory.borrow(t)) is not None]

    kinds, tensors = [*map(_mirror_of, optimizers)], parameters_of(optimizers)
    distinct = dict.fromkeys(tensors)
    # A list runs its own steps, unless it has a SparseAdam, for which that would be slow.
    inside = len(kinds) == 1 or SparseAdam in kinds
    # PyTorch updates a parameter once for each time that it is listed.
    if None in kinds or not inside or len(distinct) < len(tensors):
        return [(None, [borrowed(distinct)])]
    return [
        (kind, [borrowed(group["params"]) for group in it.param_groups])
        for kind, it in zip(kinds, optimizers)
    ]


def _mirror_of(optimizer: Any) -> type[Mirror] | None:
    if any(_hooks_of(optimizer)) or any(it.get("differentiable") for it in optimizer.param_groups):
        return None
    if any(t._post_accumulate_grad_hooks for t in parameters_of([optimizer])):
        return None
    for kind, mirror in MIRRORS.items():
        if isinstance(optimizer, kind) and all(
            _unwrapped(getattr(optimizer, name, None)) is _unwrapped(getattr(kind, name, None))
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
        if not (
            code and code.co_filename.startswith(PYTORCH_FOLDER) and hasattr(method, "__wrapped__")
        ):
            return method
        method = method.__wrapped__


class Binding:
    """PyTorch's optimizers and ours, for one `Layout`. Before each update, call `refresh` if
    `changed` says so, and then `prepare`."""

    def __init__(self, optimizers: list[Any], layout: Layout, max_grad_norm: float | None) -> None:
        self._optimizers, self._layout = optimizers, _identities(layout)
        self.parameters = [p for _, groups in layout for group in groups for p in group]
        self._mirrors = [
            kind(it, groups, max_grad_norm)
            for it, (kind, groups) in zip(optimizers, layout)
            if kind
        ]
        self.ours: Mirror | MirrorList | HandOver
        if not self._mirrors:
            self.ours = HandOver(optimizers, self.parameters, max_grad_norm)
        else:
            self.ours = MirrorList(self._mirrors) if len(layout) > 1 else self._mirrors[0]
        self._counts = [it.counts for it in self._mirrors if it.may_copy_counts()]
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
        self._options = [
            _Options(*groups)
            for theirs, ours in zip(self._optimizers, self._mirrors)
            for groups in zip(theirs.param_groups, ours.param_groups)
        ]
        for it in self._options:
            it.copy()
        facts += [fact for ours in self._mirrors for fact in ours.borrow_state()]
        self.changed = snapshot.not_taken if provisionally else snapshot.snapshot(facts)

    def prepare(self) -> None:
        """Copies the options and the counts that have changed, and does what `zero_grad` would."""
        for it in self._options:
            if it.read(it.theirs) != it.seen:
                it.copy()
        for counts in self._counts:
            for count in counts.values():
                count.before_update()
        if self._has_grads is None or self._has_grads():
            for t in self._tensors:
                t.grad = None
            self._has_grads = self._has_grads or snapshot.snapshot(
                snapshot.attribute(t, "grad") for t in self._tensors
            )


def _identities(layout: Layout) -> object:
    return [(kind, [[*map(id, group)] for group in groups]) for kind, groups in layout]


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
