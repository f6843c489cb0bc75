"""Sorts an arena's live blocks by who made them and who pins them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from arena import state
from arena._ffi import lib
from arena._shim import Heap
from arena.diagnostics.sites import named, owner_of, shortened
from arena.diagnostics.tables import MAX_ROWS, Column, counted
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

    @property
    def key(self) -> tuple[Any, ...]:
        return self.label, self.site, self.kind, self.pinned_by, self.owner

    @property
    def node(self) -> str | None:
        """The owner. Where there is none, a plain label written as "name#index" stands in."""
        labels = [*(pinner.label for pinner in self.pinned_by), self.label]
        return self.owner or next(filter(_is_numbered, labels), None)

    @property
    def name(self) -> str:
        name = self.label or f"unlabelled {'adopted' if self.kind == 'adopted' else 'step'} blocks"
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
        return {**fields, "node": self.node}


class Holders(NamedTuple):
    holders: list[Holder]
    """Largest first."""
    floor: Holder | None
    """The one block that holds the floor up."""


def _is_numbered(label: str | None) -> bool:
    name, _, index = (label or "").rpartition("#")
    return bool(name) and index.isdecimal()


def kind_of(flags: int) -> str:
    return "adopted" if flags & lib.PA_ADOPTED else "exempt" if flags & lib.PA_EXEMPT else "step"


def list_holders(heap: Heap) -> Holders:
    """Groups the live blocks. It allocates nothing through NumPy, which may be using this arena."""
    blocks, stats, standing = state.list_blocks(heap), state.raw_stats(heap), heap._standing
    fields = ("id", "offset", "nbytes", "epoch", "label", "pins", "flags")
    # Tallies go by the core's numbers, so that names are looked up once for many blocks.
    tallies: dict[tuple[Any, ...], Holder] = {}
    floor, retained = None, 0
    for row in zip(*(blocks[field].tolist() for field in fields)):
        block_id, offset, nbytes, epoch, label, pins, flags = row
        if flags & lib.PA_RETAINED:
            retained += nbytes
            continue
        pinners = tuple(dict.fromkeys(it // 2 for it in standing.get(block_id, ())))
        key = label, kind_of(flags), pinners
        if key not in tallies:
            tallies[key] = _holder(heap, *key)
        counting = [tallies[key]]
        survivor = epoch < stats.epoch and offset < stats.floor
        if survivor and offset + nbytes >= stats.floor:
            floor = _holder(heap, *key)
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
    return Holders(sorted(tallies.values(), key=lambda holder: -holder.nbytes), floor)


def _holder(heap: Heap, label: int, kind: str, pinners: Sequence[int]) -> Holder:
    pinned_by = tuple(Pinner(*named(heap, number)[:2]) for number in pinners)
    owners = [owner_of(heap, number) for number in (*pinners, label)]
    return Holder(*named(heap, label)[:2], kind, pinned_by, next(filter(None, owners), None))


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
        Column("label", [h.label or "-" for h in shown]),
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
