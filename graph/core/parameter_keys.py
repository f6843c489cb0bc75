"""The keys of a graph's parameters, by which files and other ranks know them.

Parameters that share a name are numbered in their order of creation, which another program need not
share. So each key has a role, which says how the graph uses that parameter.
"""

from __future__ import annotations

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from graph.core.parameter import Parameter
from graph.core.schedule import Schedule
from graph.engines.tensor import Shape


class Role(NamedTuple):
    shape: Shape
    order: int
    """Its place in the order of first use, or -1 if the graph does not use it."""
    depth: int
    """How many parameters of its name and shape feed that use."""
    inputs: int
    """A checksum of the names of the inputs that feed it."""
    later: int
    """A checksum of the shapes of the parameters that its results go on to meet."""


class Naming(NamedTuple):
    named: dict[str, Parameter]
    roles: dict[str, Role]
    """It has more keys than `named` if they are those of a larger graph."""


class Keys:
    """A graph's namings: the one that it saves under, and those that an older file may have."""

    def __init__(self, schedule: Schedule) -> None:
        # A model that is later put inside another gets longer paths, and its graph keeps these.
        self._built_with = {p: p.name for p in schedule.parameters.values()}
        self._inherited: list[Naming] = []
        self._for_selections: list[Naming] | None = None
        """What the graphs that are selected from this one inherit. It is worked out once."""

    def naming(self, schedule: Schedule, others: Iterable[Parameter] = ()) -> Naming:
        """The one to save under. `others` are parameters that the graph may lack."""
        parameters = [*self._built_with, *others]
        names = {p: p.place.name or self._built_with.get(p, p.name) for p in parameters}
        return _naming(schedule, names)

    def earlier_namings(self, schedule: Schedule, others: Iterable[Parameter]) -> list[Naming]:
        """Those that a file may have instead: from before the layers were in a module, and from
        each graph that this one was selected from."""
        names = {p: p.place.name or p.short_name for p in [*self._built_with, *others]}
        complete = [it for it in self._inherited if len(it.named) == len(names)]
        return [_naming(schedule, names), *complete]

    def inherit(self, parent: Keys, schedule: Schedule) -> None:
        """`schedule` is the parent's. It keeps none of the parent's other parameters alive."""
        if parent._for_selections is None:
            shared = len({*parent._built_with.values()}) < len(parent._built_with)
            parent._for_selections = [parent.naming(schedule)] * shared + parent._inherited
        self._inherited = [
            Naming({key: p for key, p in it.named.items() if p in self._built_with}, it.roles)
            for it in parent._for_selections
        ]


def name_in(key: str) -> str:
    """The key without its number: "weight#2" gives "weight"."""
    return re.sub(r"#\d+$", "", key)


def look_alikes(shapes: Mapping[str, Shape]) -> dict[tuple[str, Shape], list[str]]:
    """The keys by name and shape."""
    groups = defaultdict(list)
    for key, shape in shapes.items():
        groups[name_in(key), shape].append(key)
    return groups


def doubtful_keys(ours: Mapping[str, Role], theirs: Mapping[str, Role]) -> dict[str, list[str]]:
    """Each key of both sides that may not mean the same parameter on both, with their keys that it
    could be.

    Parameters of one name and shape are grouped by none, and then by more and more, of `depth`,
    `inputs` and `later`. Groups of equal size on both sides are paired in order of use, and a finer
    grouping overrules a coarser one. A key is doubtful unless that pairs it with itself.
    """
    doubtful: dict[str, list[str]] = {}
    their_groups = look_alikes({key: it.shape for key, it in theirs.items()})
    for group, own in look_alikes({key: it.shape for key, it in ours.items()}).items():
        other, partners = their_groups.get(group, []), dict[str, str]()
        if len(own) == 1 == len(other):
            continue
        for fields in range(4):
            alike = _by_role(other, theirs, fields)
            for role, keys in _by_role(own, ours, fields).items():
                if len(keys) == len(alike[role]):
                    partners.update(zip(keys, alike[role]))
        doubtful |= {key: other for key in {*own} & {*other} if partners.get(key) != key}
    return doubtful


def _by_role(keys: list[str], roles: Mapping[str, Role], fields: int) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for key in sorted(keys, key=lambda key: roles[key].order):
        groups[roles[key][2 : 2 + fields]].append(key)
    return groups


def _naming(schedule: Schedule, names: Mapping[Parameter, str]) -> Naming:
    named: dict[str, Parameter] = {}
    repeats = Counter[str]()
    for p, name in names.items():
        key = name
        while key in named:
            repeats[name] += 1
            key = f"{name}#{repeats[name]}"
        named[key] = p
    return Naming(named, _roles(schedule, named))


def _roles(schedule: Schedule, named: Mapping[str, Parameter]) -> dict[str, Role]:
    """Sets of parameters, of inputs and of shapes are the bits of integers here."""
    bits = {p: 1 << at for at, p in enumerate(named.values())}
    inputs = {slot: 1 << at for at, slot in enumerate(schedule.inputs, len(bits))}
    feeding = inputs | {slot: bits[p] for slot, p in schedule.parameters.items()}
    first_uses: dict[Parameter, tuple[int, int]] = {}
    for node in schedule.nodes:
        fed = reduce(or_, [feeding.get(slot, 0) for slot in node.inputs], 0)
        feeding.update(dict.fromkeys(node.outputs, fed))
        for p in map(schedule.parameters.get, node.inputs):
            if p is not None:
                first_uses.setdefault(p, (len(first_uses), fed))
        for slot in node.last_uses:
            feeding.pop(slot, None)

    later, roles = _later_shapes(schedule), {}
    for keys in look_alikes({key: p.shape for key, p in named.items()}).values():
        alike = sum(bits[named[key]] for key in keys)
        for key in keys:
            order, fed = first_uses.get(p := named[key], (-1, 0))
            names = [schedule.inputs[slot].name for slot, bit in inputs.items() if fed & bit]
            depth = (fed & alike & ~bits[p]).bit_count()
            roles[key] = Role(p.shape, order, depth, _checksum(names), later.get(p, 0))
    return {key: roles[key] for key in named}


def _later_shapes(schedule: Schedule) -> dict[Parameter, int]:
    shapes = dict.fromkeys(p.shape for p in schedule.parameters.values())
    bits = {shape: 1 << at for at, shape in enumerate(shapes)}
    own = {slot: bits[p.shape] for slot, p in schedule.parameters.items()}
    later: dict[int, int] = defaultdict(int)
    for node in reversed(schedule.nodes):
        met = [*(later[slot] for slot in node.outputs), *(own.get(s, 0) for s in node.inputs)]
        for slot in node.inputs:
            later[slot] = reduce(or_, met, later[slot])
    checksums = {
        found: _checksum([shape for shape, bit in bits.items() if found & bit])
        for found in {later[slot] for slot in own}
    }
    return {p: checksums[later[slot]] for slot, p in schedule.parameters.items()}


def _checksum(items: list[Any]) -> int:
    return zlib.crc32(ascii(sorted(items)).encode())
