"""Finds the traced tensors and numbers that Python code holds, so that it can run later on real
ones: a hook may use a mask from its closure, or an attribute that forward gave to its module."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import setitem
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from graph.torch.trace.symbols import SYMBOLIC


class _Holder(NamedTuple):
    """One place that holds an object: a cell, an attribute or an item."""

    get: Any
    set: Any
    private: bool = False
    """Only the code itself can read it."""


class Closure:
    """The places, among all that `root` reaches, that hold traced things. The search follows an
    attribute or a global only if some code that it has met names it."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._found: list[tuple[_Holder, pytree.TreeSpec, list[Any]]] = []

    def find(self) -> list[Any]:
        names: set[str] = set()
        while True:
            count, self._found = len(names), []
            self._search(names)
            if len(names) == count:
                break
        traced = [it for _, _, leaves in self._found for it in leaves if _is_traced(it)]
        for _, _, leaves in self._found:
            leaves[:] = [_TRACED if _is_traced(it) else it for it in leaves]
        return traced

    def release(self, shared: bool = False) -> None:
        """Empties the places that only its code reads, or the `shared` ones too, so that the trace
        can let go of its tensors."""
        for holder, _, _ in self._found:
            if holder.private or shared:
                with suppress(LookupError):
                    holder.set(())

    @contextmanager
    def holding(self, values: Sequence[Any]) -> Iterator[None]:
        """Inside it, these stand where the traced things did."""
        given, before = iter(values), []
        for holder, spec, leaves in self._found:
            item = spec.unflatten([next(given) if it is _TRACED else it for it in leaves])
            with suppress(LookupError):  # the list that held it has been emptied since
                before.append((holder, holder.get(), item))
                holder.set(item)
        try:
            yield
        finally:
            for holder, earlier, item in reversed(before):
                with suppress(LookupError):
                    if holder.get() is item:
                        holder.set(earlier)

    def _search(self, names: set[str]) -> None:
        pending, seen = [self._root], {}
        while pending:
            if id(item := pending.pop()) in seen:
                continue
            seen[id(item)] = item
            pending += _parts(item, names)
            for holder in _holders(item, names):
                if isinstance(held := holder.get(), _CLOSED) and not _is_traced(held):
                    continue
                leaves, spec = pytree.tree_flatten(held, lambda it: not isinstance(it, tuple))
                if any(map(_is_traced, leaves)):
                    self._found.append((holder, spec, leaves))
                pending += [it for it in leaves if not isinstance(it, _CLOSED)]


_TRACED = object()
_CLOSED = (torch.Tensor, *SYMBOLIC, ModuleType, str, int, float, type(None))


def _is_traced(item: Any) -> bool:
    return isinstance(item, (FakeTensor, *SYMBOLIC))


def _parts(item: Any, names: set[str]) -> list[Any]:
    """What it holds in places that cannot be assigned. A function adds its names."""
    if isinstance(item, FunctionType):
        names.update(_names_in(item.__code__))
        return [item.__kwdefaults__ or {}]
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, partial):
        return [item.func, item.keywords]
    kinds = item.__mro__ if isinstance(item, type) else type(item).__mro__
    wanted = {*names, "__call__"}
    own = [vars(it) for it in kinds if not it.__module__.startswith(("torch.", "builtins"))]
    parts = [members[name] for members in own for name in wanted.intersection(members)]
    if isinstance(item, torch.nn.Module):
        parts += [child for name, child in item._modules.items() if name in names or name.isdigit()]
    return [it for it in parts if not isinstance(it, _CLOSED)]


def _holders(item: Any, names: set[str]) -> Iterator[_Holder]:
    if isinstance(item, FunctionType):
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # it is empty
                cell.cell_contents  # noqa: B018
                yield _attribute(cell, "cell_contents")
        yield _attribute(item, "__defaults__")
        if not item.__globals__.get("__name__", "").startswith("torch."):
            used = _names_in(item.__code__).intersection(item.__globals__)
            yield from (_entry(item.__globals__, name) for name in sorted(used))
    elif isinstance(item, partial):
        yield _Holder(lambda: item.args, partial(_set_arguments, item), True)
    elif isinstance(item, dict):
        yield from (_entry(item, key) for key in [*item])
    elif isinstance(item, list):
        yield from (
            _Holder(partial(item.__getitem__, at), partial(setitem, item, at))
            for at in range(len(item))
        )
    elif isinstance(attributes := getattr(item, "__dict__", None), dict):
        yield from (_entry(attributes, name) for name in [*attributes] if name in names)


def _attribute(item: Any, name: str) -> _Holder:
    return _Holder(partial(getattr, item, name), partial(setattr, item, name), True)


def _entry(entries: dict[Any, Any], key: Any) -> _Holder:
    return _Holder(partial(entries.get, key), partial(setitem, entries, key))


def _set_arguments(function: Any, args: tuple[Any, ...]) -> None:
    function.__setstate__((function.func, args, function.keywords, vars(function)))


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(it) for it in code.co_consts if isinstance(it, CodeType)]
    return set(code.co_names).union(*inner)
