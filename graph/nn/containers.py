"""Modules that only hold others, under their positions or their keys."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from graph.engines.errors import GraphError
from graph.nn.members import check_key, checked, move_members
from graph.nn.module import Module
from graph.nn.scoping import note_assignment, note_read


class _Container(Module):
    def _items(self) -> dict[str, Module]:
        return {key: item for key, item in vars(self).items() if isinstance(item, Module)}

    def __len__(self) -> int:
        return len(self._items())

    def _put(self, modules: dict[str, Module]) -> None:
        for key, module in modules.items():
            vars(self)[key] = module
            note_assignment(self._module_scope, key, module)


class _Ordered(_Container):
    def __iter__(self) -> Iterator[Any]:
        items = self._items()
        note_read(self._module_scope, str(len(items)), None)  # so that an append is noticed
        return iter([getattr(self, key) for key in items])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._derived(dict([*self._items().items()][index]))
        return getattr(self, self._key(index))

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._key(index), module)

    def __delitem__(self, index: int | slice) -> None:
        modules = [*self]
        del modules[index]
        self._renumber(modules)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def __add__(self, modules: Iterable[Module]) -> Any:
        return self._derived({str(i): module for i, module in enumerate([*self, *modules])})

    def append(self, module: Module) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        added, held = self._checked(modules), self._items()
        start = max([len(held), *(int(key) + 1 for key in held if key.isdecimal())])
        self._put({str(i): module for i, module in enumerate(added, start)})
        self._find_members()
        return self

    def insert(self, index: int, module: Module) -> None:
        modules = [*self]
        modules.insert(index, module)
        self._renumber(self._checked(modules))

    def pop(self, index: int = -1) -> Any:
        module = self[index]
        del self[index]
        return module

    def _derived(self, items: dict[str, Module]) -> Module:
        """A new container for a slice or a sum. When it is dropped its members forget it, so that
        its keys do not stay in their names."""
        derived = self._holding(items)
        weakref.finalize(derived, move_members, derived._module_scope, derived._module_places, {})
        return derived

    def _holding(self, items: dict[str, Module]) -> Module:
        raise NotImplementedError

    def _key(self, index: int) -> str:
        keys = [*self._items()]
        if not -len(keys) <= operator.index(index) < len(keys):
            raise IndexError(f"index {index} is out of range for {len(keys)} modules")
        return keys[index]

    def _checked(self, modules: Iterable[Module]) -> list[Module]:
        kind = type(self).__name__
        if not isinstance(modules, Iterable):
            raise GraphError(f"{kind} takes a list of modules, not a {type(modules).__name__}")
        return [checked(self, module, Module) for module in modules]

    def _renumber(self, modules: list[Module]) -> None:
        for key in self._items():
            del vars(self)[key]
            note_assignment(self._module_scope, key, None)
        self.extend(modules)


class Sequential(_Ordered):
    """Calls its modules in order. They may come as one dict, whose keys they then keep."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for key, module in modules[0].items():
                self.add_module(key, module)
        else:
            self.extend(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x

    def _holding(self, items: dict[str, Module]) -> Module:
        return Sequential(items)


class ModuleList(_Ordered):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _holding(self, items: dict[str, Module]) -> Module:
        return ModuleList(items.values())


class ModuleDict(_Container):
    """Keeps the order of insertion. Each module is also an attribute."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __contains__(self, key: object) -> bool:
        return key in self._items()

    def __getitem__(self, key: str) -> Any:
        note_read(self._module_scope, key, module := self._items()[key])
        return module

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> list[str]:
        return [*self._items()]

    def values(self) -> list[Any]:
        return [module for _, module in self.items()]

    def items(self) -> list[tuple[str, Any]]:
        return [(key, getattr(self, key)) for key in self._items()]

    def pop(self, key: str) -> Any:
        module = self[key]
        delattr(self, key)
        return module

    def update(self, modules: Any) -> None:
        """Takes a mapping, or pairs of a key and a module."""
        added = {key: checked(self, module, Module) for key, module in dict(modules).items()}
        for key in added:
            check_key(self, key)
        self._put(added)
        self._find_members()
