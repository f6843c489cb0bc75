"""Makes every assignment to an optimizer's attribute take effect at its next update."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any

from graph.engines.errors import GraphError
from graph.optim.groups import Group

_METHODS = "step", "update"
_BOOKKEEPING = {"params", "param_groups", "_groups", "_states", "_read_by_update"}


class OptionsAsAttributes:
    """`opt.weight_decay` is the option that all groups share, and assigning it sets it in all. A
    subclass's own attributes stay its own, and an update that read one is traced again."""

    param_groups: tuple[Group, ...]
    _constructing = True
    _read_by_update: Set[str] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _constructor(cls.__init__)  # type: ignore[method-assign]

    def __getattr__(self, name: str) -> Any:
        if not self._is_option(name):
            return object.__getattribute__(self, name)  # for its error
        return self._shared(name)

    def __setattr__(self, name: str, item: Any) -> None:
        if type(getattr(type(self), name, None)) is property:  # a schedule sets `lr` at every step
            return object.__setattr__(self, name, item)
        own = vars(self)
        is_option = self._is_option(name) and not self._constructing
        if is_option and (name not in own or self._mirrors(name)):
            self._set_shared(name, item)
            if name not in own:
                return
        old = own.get(name)
        super().__setattr__(name, item)
        matters = name in _METHODS or name in self._read_by_update
        if matters and not (_is_plain(item) and _same(item, old)):
            for group in own.get("param_groups", ()):
                group.invalidate()

    def _is_option(self, name: str) -> bool:
        if name[0] == "_" or hasattr(type(self), name):
            return False
        return any(name in group for group in vars(self).get("param_groups", ()))

    def _mirrors(self, name: str) -> bool:
        """Whether the constructor kept a copy of this option as an attribute."""
        own = vars(self)[name]
        return _is_plain(own) and any(_same(own, it.get(name)) for it in self.param_groups)

    def _shared(self, name: str) -> Any:
        if not any(name in group for group in self.param_groups):
            raise GraphError(f'{type(self).__name__} has no option "{name}"')
        first, *others = options = [group.get(name) for group in self.param_groups]
        if not all(_same(first, it) for it in others):
            what = "learning rates" if name == "lr" else f"values of {name}"
            raise _Unshared(
                f"the groups have different {what}, {options}: "
                f'use opt.param_groups[i]["{name}"] in place of opt.{name}'
            )
        return first

    def _set_shared(self, name: str, item: Any) -> None:
        if len(groups := self.param_groups) == 1 and name in groups[0]:
            return groups[0].assign(groups[0].checked({name: item}))
        self._shared(name)
        changes = [group.checked({name: item}) for group in self.param_groups]
        for group, change in zip(self.param_groups, changes):
            group.assign(change)

    def _read_attributes(self) -> list[Any]:
        """The values of the instance attributes that an update has read."""
        own = vars(self)
        names = own.keys() & self._read_by_update
        return [own[name] for name in sorted(names - _BOOKKEEPING)]

    @contextmanager
    def _noting_reads(self) -> Iterator[None]:
        """Notes which attributes the block reads, by swapping in a subclass that overrides
        `__getattribute__`. A permanent override would slow every step."""
        kind: Any = type(self)
        read = vars(self).setdefault("_read_by_update", set())
        object.__setattr__(self, "__class__", _noting(kind))
        try:
            yield
        finally:
            object.__setattr__(self, "__class__", kind)
        if not read.isdisjoint(("param_groups", "_groups")):  # it read options without `hyper`
            for group in self.param_groups:
                for name in {*group, "max_grad_norm"} - {"params"}:
                    group.assume(name, repr)


class _Unshared(GraphError, AttributeError):
    """The groups differ in an option. It is an AttributeError too, so that `hasattr` works."""


def _constructor(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def construct(self: OptionsAsAttributes, /, *args: Any, **kwargs: Any) -> None:
        outermost = "_constructing" not in vars(self)
        self._constructing = True
        init(self, *args, **kwargs)
        self._constructing = not outermost

    return construct


@functools.cache
def _noting(kind: type) -> type:
    def getattribute(self: Any, name: str) -> Any:
        object.__getattribute__(self, "_read_by_update").add(name)
        return kind.__getattribute__(self, name)  # type: ignore[call-arg]

    fields = {"__getattribute__": getattribute, "__slots__": (), "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), fields)


def _is_plain(item: Any) -> bool:
    if isinstance(item, tuple):
        return all(map(_is_plain, item))
    return isinstance(item, int | float | str | None)


def _same(first: Any, second: Any) -> bool:
    return first is second or (_is_plain(first) and _is_plain(second) and first == second)
