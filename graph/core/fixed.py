"""Attributes and collections that refuse a change, because it would have no effect."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from graph.engines.errors import GraphError

_Class = TypeVar("_Class", bound=type)


class _SetOnce:
    """It has no `__get__`, so reading the attribute costs no call."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __set__(self, owner: Any, item: Any) -> None:
        if vars(owner).setdefault(self._name, item) is not item:
            self.__delete__(owner)

    def __delete__(self, owner: Any) -> NoReturn:
        raise GraphError(f"{type(owner).__name__}.{self._name} cannot be changed: {self._advice}")


def fixed(names: str, advice: str) -> Callable[[_Class], _Class]:
    """Has a class refuse new values for these attributes, all of which its constructor sets."""

    def decorate(cls: _Class) -> _Class:
        for name in names.split():
            setattr(cls, name, _SetOnce(name, advice))
        return cls

    return decorate


def _refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise GraphError(self.refusal)


class FixedList(list[Any]):
    """A subclass gives the `refusal`."""

    refusal: str
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ([*self],)


class FixedDict(dict[Any, Any]):
    """A subclass gives the `refusal`."""

    refusal: str
    __setitem__ = __delitem__ = __ior__ = _refuse
    update = setdefault = pop = popitem = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ({**self},)
