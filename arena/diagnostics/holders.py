"""Sorts an arena's live blocks by who made them and who pins them."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from arena import state
from arena._ffi import lib
from arena._shim import Heap
from arena.diagnostics.sites import Note, Stack, named, owner_of, shortened
from arena.diagnostics.tables import MAX_ROWS, Column, counted
from arena.diagnostics.usage import Share, merged, module_and_role
from arena.sizes import format_size

#: The fields of a holder that add up over its blocks.
COUNTS = ("nbytes", "blocks", "pins", "deferred", "retained_bytes")


class Pinner(NamedTuple):
    """The label given to a pin and, with `trace`, the line that took it."""

    label: str | None
    site: str | None

    def __str__(self) -> str:
        return " at ".join(filter(None, (self.label, shortened(self.site))))


@dataclass
class Holder:
    """Live blocks of one kind that have the same label, line and pinners."""

    label: str | None
    site: str | None
    kind: str
    """"step", "exempt" or "adopted"."""
    pinned_by: tuple[Pinner, ...]
    owner: str | None = None
    """The owner that pins them or, failing that, made them. A `Label` names it."""
    nbytes: int = 0
    blocks: int = 0
    pins: int = 0
    age: int = 0
    """The resets that the oldest of them has survived."""
    deferred: int = 0
    """How many have been freed, and wait for their last unpin."""
    retained_bytes: int = 0
    """Dead bytes right under them. The last reset could not rewind the offset over those."""
    module: str | None = None
    """With `track`, the path of the module that they count for."""
    role: str | None = None
    stack: Stack = field(default=(), repr=False)
    """With `trace`, the call stack behind most of their bytes, innermost first."""

    @property
    def key(self) -> tuple[Any, ...]:
        return self.label, self.site, self.kind, self.pinned_by, self.owner, self.module, self.role

    @property
    def node(self) -> str | None:
        """The owner. Where there is none, a plain label written as "name#index" stands in."""
        labels = [*(pinner.label for pinner in self.pinned_by), self.label]
        return self.owner or next(filter(_is_numbered, labels), None)

    @property
    def name(self) -> str:
        kind = "adopted" if self.kind == "adopted" else "step"
        name = self.label or self.role or f"unlabelled {kind} blocks"
        if self.module:
            name += f" of {self.module}"
        if self.site:
            name += f" from {shortened(self.site)}"
        if self.pinned_by:
            name += f" (pinned by {self.pinners})" if self.pinners else " (pinned)"
        return name

    @property
    def pinners(self) -> str:
        return ", ".join(filter(None, map(str, self.pinned_by)))

    def to_dict(self) -> dict[str, Any]:
        fields = {**asdict(self), "pinned_by": [pinner._asdict() for pinner in self.pinned_by]}
        del fields["owner"]  # the stored format calls it "node"
        return {**fields, "node": self.node, "stack": [it._asdict() for it in self.stack]}


class Holders(NamedTuple):
    holders: list[Holder]
    """Largest first."""
    floor: Holder | None
    """The one block that holds the floor up."""
    blocks: np.ndarray
    """The listing that they were made from."""


class Tracked(NamedTuple):
    """What `track` knows of an arena's blocks."""

    notes: Mapping[int, Note]
    """By block id."""
    nodes: Mapping[tuple[int, int], Sequence[str]]
    """The autograd nodes behind the pins of a block id and a label number."""
    outside: Sequence[Share]


def _is_numbered(label: str | None) -> bool:
    name, _, index = (label or "").rpartition("#")
    return bool(name) and index.isdecimal()


def kind_of(flags: int) -> str:
    return "adopted" if flags & lib.PA_ADOPTED else "exempt" if flags & lib.PA_EXEMPT else "step"


_Pins = tuple[tuple[int, tuple[str, ...]], ...]
"""For each pin of a block, its label number and the autograd nodes behind it."""


class _Namer:
    """Puts names to the core's numbers. That is slow, so callers group by number first."""

    def __init__(self, heap: Heap, tracked: Tracked | None) -> None:
        self._heap, self._has_roles = heap, tracked is not None
        self.tracked = tracked or Tracked({}, {}, ())
        self._origin = functools.cache(functools.partial(named, heap))

    def shares(self, blocks: np.ndarray) -> list[Share]:
        sizes: dict[tuple[Any, ...], list[int]] = {}
        for block, nbytes, label, pin_label, pins, flags in _rows(blocks):
            if not flags & lib.PA_RETAINED:
                key = self.tracked.notes.get(block), label, pin_label, pins > 0
                sizes.setdefault(key, []).append(nbytes)
        inside = [Share(sum(it), len(it), *self._traits(*key)) for key, it in sizes.items()]
        return merged([*inside, *self.tracked.outside])

    def _traits(
        self, note: Note | None, label: int, pin_label: int, pinned: bool
    ) -> tuple[str | None, str | None, Stack, str | None, str | None]:
        made, pinner = self._origin(label), self._origin(pin_label) if pinned else None
        module, role = module_and_role(note or Note(), made, pinner, self._has_roles)
        return made.label, made.site, made.stack, module, role

    def pins(self, block: int) -> _Pins:
        numbers = [it // 2 for it in self._heap._pin_labels.get(block, ())]
        return tuple((it, tuple(self.tracked.nodes.get((block, it), ()))) for it in numbers)

    def holder(
        self, note: Note | None, label: int, pin_label: int, kind: str, pins: _Pins
    ) -> Holder:
        """A holder with no blocks yet."""
        text, site, stack, module, role = self._traits(note, label, pin_label, bool(pins))
        pinners: dict[Pinner, None] = {}
        owners: list[str | None] = []
        for number, nodes in pins:
            origin = self._origin(number)
            owners += nodes or [owner_of(self._heap, number)]
            elsewhere = f" in {origin.module}" if origin.module not in (None, module) else ""
            for name in nodes or (origin.label,):
                pinners[Pinner(name and name + elsewhere, origin.site)] = None
        owner = next(filter(None, owners), None) or owner_of(self._heap, label)
        return Holder(text, site, kind, (*pinners,), owner, module=module, role=role, stack=stack)


def _rows(blocks: np.ndarray, *more: str) -> Iterator[tuple[int, ...]]:
    fields = ("id", "nbytes", "label", "pin_label", "pins", "flags", *more)
    return zip(*(blocks[name].tolist() for name in fields))


def list_holders(heap: Heap, tracked: Tracked | None = None) -> Holders:
    """Groups the live blocks. It allocates nothing through NumPy, which may be using this arena."""
    blocks, stats, namer = state.list_blocks(heap), state.raw_stats(heap), _Namer(heap, tracked)
    tallies: dict[tuple[Any, ...], Holder] = {}
    floor, retained = None, 0
    for row in _rows(blocks, "offset", "epoch"):
        block, nbytes, label, pin_label, pins, flags, offset, epoch = row
        if flags & lib.PA_RETAINED:
            retained += nbytes
            continue
        note, pinners = namer.tracked.notes.get(block), namer.pins(block) if pins else ()
        key = note, label, pin_label, kind_of(flags), pinners
        if key not in tallies:
            tallies[key] = namer.holder(*key)
        counting = [tallies[key]]
        survivor = epoch < stats.epoch and offset < stats.floor
        if survivor and offset + nbytes >= stats.floor:
            floor = namer.holder(*key)
            counting.append(floor)
        for holder in counting:
            holder.nbytes += nbytes
            holder.blocks += 1
            holder.pins += pins
            holder.age = max(holder.age, stats.epoch - epoch)
            holder.deferred += bool(flags & lib.PA_DEFERRED)
            holder.retained_bytes += retained if survivor else 0
        if survivor:
            retained = 0
    return Holders(_joined(tallies.values()), floor, blocks)


def _joined(holders: Iterable[Holder]) -> list[Holder]:
    """One line has many stacks. Its holder keeps the one with the most bytes."""
    joined: dict[tuple[Any, ...], Holder] = {}
    for it in sorted(holders, key=lambda holder: -holder.nbytes):
        first = joined.setdefault(it.key, it)
        if first is not it:
            first.age = max(first.age, it.age)
            for name in COUNTS:
                setattr(first, name, getattr(first, name) + getattr(it, name))
    return sorted(joined.values(), key=lambda holder: -holder.nbytes)


def list_shares(heap: Heap, blocks: np.ndarray, tracked: Tracked | None) -> list[Share]:
    return _Namer(heap, tracked).shares(blocks)


def tabulate(holders: Sequence[Holder], signed: bool = False) -> tuple[list[Column], list[str]]:
    """The columns for the first holders, and a line about the rest."""
    shown, rest = holders[:MAX_ROWS], holders[MAX_ROWS:]

    def size(nbytes: int) -> str:
        return ("+" if signed and nbytes > 0 else "") + format_size(nbytes)

    def count(number: int) -> str:
        return f"{number:{'+' if signed else ''},}" if number else ""

    columns = [
        Column("bytes", [size(h.nbytes) for h in shown], True),
        Column("blocks", [count(h.blocks) for h in shown], True),
        Column("label", [h.label or ("" if h.role else "-") for h in shown]),
        Column("role", [h.role or "" for h in shown]),
        Column("module", [h.module or "" for h in shown]),
        Column("kind", [h.kind for h in shown]),
        Column("age", [f"{h.age:,}" for h in shown], True),
        Column("pins", [count(h.pins) for h in shown], True),
        Column("deferred", [count(h.deferred) for h in shown], True),
        Column(
            "retains", [size(h.retained_bytes) if h.retained_bytes else "" for h in shown], True
        ),
        Column("allocated at", [shortened(h.site) for h in shown]),
        Column("pinned by", [h.pinners for h in shown]),
    ]
    more = f"and {size(sum(h.nbytes for h in rest))} in {counted(len(rest), 'more holder')}."
    return columns, [more] if rest else []
