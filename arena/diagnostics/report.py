"""What `Arena.report` returns."""

from dataclasses import dataclass, field, replace
from typing import Any

from arena.diagnostics.holders import Holder, tabulate
from arena.diagnostics.tables import Column, Tabular, counted
from arena.sizes import format_size
from arena.state import Stats

_COUNTS = ("nbytes", "blocks", "pins", "deferred")


@dataclass(frozen=True, repr=False)
class Report(Tabular):
    """An arena at one moment. It holds numbers and text, and keeps no memory alive."""

    stats: Stats
    holders: list[Holder]
    """Largest first. In a report `since` another, only those that grew, and by how much."""
    floor: Holder | None
    """The block that holds the floor up."""
    earlier: Stats | None = None
    _all_holders: list[Holder] = field(default_factory=list)
    _source: object = None

    def since(self, earlier: "Report") -> "Report":
        if not isinstance(earlier, Report):
            raise TypeError(f"report: since takes an earlier report, not {type(earlier).__name__}")
        if earlier._source is not self._source:
            raise ValueError("report: since takes a report of the same arena")
        before = {holder.key: holder for holder in earlier._all_holders}
        changes = [_minus(holder, before.get(holder.key)) for holder in self._all_holders]
        grown = [change for change in changes if change.nbytes > 0 or change.pins > 0]
        grown.sort(key=lambda change: -change.nbytes)
        return replace(self, holders=grown, earlier=earlier.stats)

    def to_dict(self) -> dict[str, Any]:
        """Everything, with no row left out, in types that `json` can write."""
        result = {
            "totals": self.stats._asdict(),
            "holders": [holder.to_dict() for holder in self.holders],
            "floor": self.floor and self.floor.to_dict(),
        }
        if self.earlier is not None:
            pairs = zip(Stats._fields, self.stats, self.earlier)
            result["change"] = {name: now - then for name, now, then in pairs}
        return result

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


def _minus(now: Holder, then: Holder | None) -> Holder:
    if then is None:
        return now
    changes = {name: getattr(now, name) - getattr(then, name) for name in _COUNTS}
    return replace(now, **changes, retained_bytes=now.retained_bytes - then.retained_bytes)
