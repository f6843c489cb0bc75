"""Sorts an arena's live blocks by who made them and who pins them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from arena import state
from arena._ffi import lib
from arena._shim import Heap
from arena.diagnostics.sites import Note, Origin, Stack, named, owner_of, shortened
from arena.diagnostics.tables import MAX_ROWS, Column, counted
from arena.diagnostics.usage import SAVED, TEMPORARIES, Share, merged
from arena.sizes import format_size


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
    """With `trace`, the call stack of the largest of them, innermost first."""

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
    shares: list[Share]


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


class _Namer:
    """Puts names to the core's numbers, once for many blocks."""

    def __init__(self, heap: Heap, tracked: Tracked | None) -> None:
        self._heap, self._tracked = heap, tracked
        self._origin = functools.cache(functools.partial(named, heap))

    def share(self, block: int, nbytes: int, label: int, pin_label: int, pins: int) -> Share:
        made: Origin = self._origin(label)
        if self._tracked is None:
            return Share(nbytes, 1, *made)
        note = self._tracked.notes.get(block, Note())
        module = note.module or self._origin(pin_label).module or made.module
        role = note.role or (SAVED if pins else TEMPORARIES)
        return Share(nbytes, 1, made.label, made.site, made.stack, module, role)

    def holder_key(self, block: int, label: int, flags: int, share: Share) -> tuple[Any, ...]:
        numbers = [it // 2 for it in self._heap._standing.get(block, ())]
        pinners: dict[Pinner, None] = {}
        owners: list[str | None] = []
        for number in numbers:
            origin = self._origin(number)
            nodes = self._tracked.nodes.get((block, number), ()) if self._tracked else ()
            owners += nodes or [owner_of(self._heap, number)]
            elsewhere = f" in {origin.module}" if origin.module not in (None, share.module) else ""
            for name in nodes or (origin.label,):
                pinners[Pinner(name and name + elsewhere, origin.site)] = None
        owner = next(filter(None, owners), None) or owner_of(self._heap, label)
        kind = kind_of(flags)
        return share.label, share.site, kind, tuple(pinners), owner, share.module, share.role


def _rows(blocks: np.ndarray, *more: str) -> Iterator[tuple[int, ...]]:
    fields = ("id", "nbytes", "label", "pin_label", "pins", *more)
    return zip(*(blocks[name].tolist() for name in fields))


def _holder(key: tuple[Any, ...]) -> Holder:
    label, site, kind, pinned_by, owner, module, role = key
    return Holder(label, site, kind, pinned_by, owner, module=module, role=role)


def list_holders(heap: Heap, tracked: Tracked | None = None) -> Holders:
    """Groups the live blocks. It allocates nothing through NumPy, which may be using this arena."""
    blocks, stats, namer = state.list_blocks(heap), state.raw_stats(heap), _Namer(heap, tracked)
    tallies: dict[tuple[Any, ...], Holder] = {}
    largest: dict[tuple[Any, ...], int] = {}
    shares = list(tracked.outside if tracked else ())
    floor, retained = None, 0
    for row in _rows(blocks, "offset", "epoch", "flags"):
        block, nbytes, label, _, pins, offset, epoch, flags = row
        if flags & lib.PA_RETAINED:
            retained += nbytes
            continue
        shares.append(share := namer.share(*row[:5]))
        key = namer.holder_key(block, label, flags, share)
        if key not in tallies:
            tallies[key] = _holder(key)
        if nbytes > largest.get(key, 0):
            largest[key], tallies[key].stack = nbytes, share.stack
        counting = [tallies[key]]
        survivor = epoch < stats.epoch and offset < stats.floor
        if survivor and offset + nbytes >= stats.floor:
            floor = _holder(key)
            floor.stack = share.stack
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
    holders = sorted(tallies.values(), key=lambda holder: -holder.nbytes)
    return Holders(holders, floor, merged(shares))


def shares_at_peak(heap: Heap, tracked: Tracked | None) -> list[Share]:
    """Empty unless the peak is being watched."""
    namer = _Namer(heap, tracked)
    shares = [namer.share(*row) for row in _rows(state.list_peak(heap))]
    return merged([*shares, *(tracked.outside if tracked else ())])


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
