"""What `Arena.report` returns."""

from dataclasses import dataclass, replace
from typing import Any

from arena._shim import Heap
from arena.diagnostics.holders import (
    COUNTS,
    Holder,
    Tracked,
    list_holders,
    list_shares,
    tabulate,
)
from arena.diagnostics.tables import Column, Tabular, counted
from arena.diagnostics.usage import SINCE, Groups, Share, Usage, merged
from arena.sizes import format_size
from arena.state import Stats, list_peak


@dataclass(frozen=True, repr=False)
class Report(Tabular):
    """An arena at one moment. It holds numbers and text, and keeps no memory alive.

    It prints as a table of the largest holders, without empty columns, and renders in a notebook.
    """

    stats: Stats
    holders: list[Holder]
    """Largest first. In a report `since` another, only those that grew, and by how much."""
    floor: Holder | None
    """The block that holds the floor up."""
    now: Usage
    """The live bytes, to be summed in other ways. `since` another report, their changes."""
    peak: Usage | None
    """The same when the most bytes were live, since the first `track`. None before that."""
    tracked: bool = False
    earlier: Stats | None = None
    _whole: "Report | None" = None
    _source: object = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of release 0.1 has no `now`, and lists all the holders as `_everyone`."""
        everyone = state.pop("_everyone", None)
        vars(self).update(state)
        if everyone is not None:
            vars(self).update(now=_usage_of("Now", everyone), peak=None)
            if self.earlier is not None:
                whole = replace(self, holders=everyone, earlier=None)
                vars(self).update(now=_usage_of(SINCE, self.holders), _whole=whole)

    def by(self, field: str) -> Groups:
        """The live bytes by "site", "module", "role" or "label"."""
        return self.now.by(field)

    def by_frame(self, frame: int | str) -> Groups:
        """The live bytes by one frame of their stacks; see `Usage.by_frame`."""
        return self.now.by_frame(frame)

    def since(self, earlier: "Report") -> "Report":
        if not isinstance(earlier, Report):
            raise TypeError(f"report: since takes an earlier report, not {type(earlier).__name__}")
        if earlier._source is not self._source:
            raise ValueError("report: since takes a report of the same arena")
        now, then = self._whole or self, earlier._whole or earlier
        before = {holder.key: holder for holder in then.holders}
        changes = [_minus(holder, before.get(holder.key)) for holder in now.holders]
        grown = [change for change in changes if change.nbytes > 0 or change.pins > 0]
        grown.sort(key=lambda change: -change.nbytes)
        return replace(
            now, holders=grown, now=now.now.since(then.now), earlier=then.stats, _whole=now
        )

    def to_dict(self) -> dict[str, Any]:
        """Everything, with no row left out, in types that `json` can write."""
        result = {
            "totals": self.stats._asdict(),
            "holders": [holder.to_dict() for holder in self.holders],
            "floor": self.floor and self.floor.to_dict(),
        }
        if self.tracked and self.peak:
            result |= {"now": self.now.to_dict(), "peak": self.peak.to_dict()}
        if self.earlier is not None:
            pairs = zip(Stats._fields, self.stats, self.earlier)
            result["change"] = {name: now - then for name, now, then in pairs}
        return result

    def _appendices(self) -> list[Tabular]:
        if not (self.tracked and self.peak):
            return []
        return [self.now] if self.earlier else [self.now, self.peak]

    def _layout(self) -> tuple[list[str], list[Column], list[str]]:
        columns, below = tabulate(self.holders, signed=self.earlier is not None)
        if self.floor:
            below.append(
                f"The floor, at {format_size(self.stats.floor)}, is held up by "
                f"{format_size(self.floor.nbytes)} of {self.floor.name}; "
                f"{format_size(self.floor.retained_bytes)} is retained because of it."
            )
        return (
            self._totals() if self.earlier is None else self._growth(self.earlier),
            columns,
            below,
        )

    def _totals(self) -> list[str]:
        size = {name: format_size(value) for name, value in self.stats._asdict().items()}
        return [
            "{live_bytes} live ({pinned_bytes} pinned, {deferred_bytes} deferred), "
            "{retained_bytes} retained, {free_bytes} in holes.".format_map(size),
            "Offset {offset}, high water {high_water}, capacity {capacity}, ".format_map(size)
            + f"{counted(self.stats.epoch, 'reset')}.",
        ]

    def _growth(self, earlier: Stats) -> list[str]:
        def change(name: str) -> str:
            nbytes = getattr(self.stats, f"{name}_bytes") - getattr(earlier, f"{name}_bytes")
            return f"{name} {'+' if nbytes >= 0 else ''}{format_size(nbytes)}"

        changes = ", ".join(map(change, ("live", "pinned", "retained")))
        lines = [f"Over {counted(self.stats.epoch - earlier.epoch, 'reset')}: {changes}."]
        return lines if self.holders else [*lines, "No holder grew."]


def report_of(heap: Heap, stats: Stats, tracked: Tracked | None, source: object) -> Report:
    holders, floor, blocks = list_holders(heap, tracked)
    shares, at_peak = (list_shares(heap, it, tracked) for it in (blocks, list_peak(heap)))
    peak = Usage("At the peak", at_peak) if at_peak or tracked else None
    return Report(stats, holders, floor, Usage("Now", shares), peak, bool(tracked), _source=source)


def _usage_of(moment: str, holders: list[Holder]) -> Usage:
    return Usage(moment, merged(Share(it.nbytes, it.blocks, it.label, it.site) for it in holders))


def _minus(now: Holder, then: Holder | None) -> Holder:
    if then is None:
        return now
    return replace(now, **{name: getattr(now, name) - getattr(then, name) for name in COUNTS})
