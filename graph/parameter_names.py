"""The names that parameters go by in files and in an optimizer's options."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from graph.core.parameter import Buffer, Parameter
from graph.engines.errors import GraphError
from graph.tensor_files import TensorFile


def all_names(p: Parameter) -> set[str]:
    """Its name, the one that it would have outside any model, and its keys in state dicts."""
    return {p.name, _flat_name(p), *p.place.state_dict_keys()} - {""}


def keys_to_save(
    parameters: Iterable[Parameter], built_with: Mapping[Parameter, str]
) -> dict[str, Parameter]:
    """`built_with` has the names from when the graph was built, so that its keys never change."""
    return _numbered({p: p.place.name or built_with.get(p, p.name) for p in parameters})


def keys_to_load(
    named: Mapping[str, Parameter], file: TensorFile, ours: bool
) -> tuple[dict[str, Parameter], set[str]]:
    """Gives each of `keys_to_save` the key under which the file has it, if any. Also returns the
    keys that one side may lack. `ours` says that `graph.save` wrote the file."""
    flat = _numbered({p: _flat_name(p) for p in named.values()})
    if ours and len(flat.keys() & file.names) > len(named.keys() & file.names):
        named = flat  # it was written before these layers were in a module

    free = file.names - named.keys()
    others = {p: sorted(free.intersection(p.place.state_dict_keys())) for p in named.values()}
    claims = Counter(key for keys in others.values() for key in keys)
    matched, optional = {}, set[str]()
    for own, p in named.items():
        stored = [own] * (own in file.names) + [key for key in others[p] if claims[key] == 1]
        key, *copies = stored or [own]
        for copy in copies:
            arrays = file.array(key, p.dtype), file.array(copy, p.dtype)
            if not np.array_equal(*arrays, equal_nan=True):
                raise GraphError(f"{key!r} and {copy!r} are tied, but their values differ")
        matched[key] = p
        optional.update(copies, [key] * (isinstance(p, Buffer) and p.optional))
    return matched, optional


def _flat_name(p: Parameter) -> str:
    return p.place.name or p.short_name


def _numbered(names: Mapping[Parameter, str]) -> dict[str, Parameter]:
    """Parameters that share a name are told apart by their order: "w", "w#1", "w#2"."""
    named: dict[str, Parameter] = {}
    repeats = Counter[str]()
    for p, name in names.items():
        key = name
        while key in named:
            repeats[name] += 1
            key = f"{name}#{repeats[name]}"
        named[key] = p
    return named
