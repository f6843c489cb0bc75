"""Checks that every pin gets its unpin."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from arena import state
from arena._shim import Heap
from arena.diagnostics.holders import Holder, list_holders, tabulate
from arena.diagnostics.sites import shortened
from arena.diagnostics.tables import counted, printable, text_table
from arena.diagnostics.usage import SAVED
from arena.sizes import format_size

OLD_AGE = 32  # resets
MUCH_MEMORY = 1 << 20  # or a quarter of the capacity, if that is less


def explain_pins(holders: Sequence[Holder]) -> str | None:
    """The text for holders that should have no pins; None if they have none."""
    pinned = [holder for holder in holders if holder.pins > 0]
    if not pinned:
        return None
    columns, more = tabulate(pinned)
    lines = [f"{counted(sum(h.pins for h in pinned), 'pin')} left:", *text_table(columns), *more]
    if not any(pinner.site for holder in pinned for pinner in holder.pinned_by):
        lines.append("Arena(trace=True) shows the line that took each pin.")
    saved: Counter[str | None] = Counter()
    for holder in pinned:
        if holder.role == SAVED and holder.owner:
            saved[holder.pinned_by[0].site] += holder.nbytes
    for site, nbytes in saved.most_common(1):
        lines.append(
            f"A graph that was built at {printable(shortened(site))} is still alive, and keeps "
            f"{format_size(nbytes)} for a backward. Keep its loss as loss.item() or loss.detach(), "
            "or run it under torch.no_grad()."
        )
    return "\n".join(lines)


def old_pins(heap: Heap, warned: set[Any]) -> Iterator[str]:
    """A warning for each holder, not yet in `warned`, whose old pin retains much memory."""
    stats = state.raw_stats(heap)
    much = min(MUCH_MEMORY, stats.capacity // 4)
    if not stats.pinned_bytes or stats.retained_bytes < much:
        return
    for holder in list_holders(heap).holders:
        # No reset would kill an exempt or adopted block, so a pin on one is not what keeps it.
        pin_keeps_it = holder.pins and (holder.kind == "step" or holder.deferred)
        costly = holder.age >= OLD_AGE and holder.retained_bytes >= much
        if pin_keeps_it and costly and holder.key not in warned:
            warned.add(holder.key)
            yield (
                f"a pin on {format_size(holder.nbytes)} of {printable(holder.name)} has stood "
                f"through {holder.age} resets, and retains {format_size(holder.retained_bytes)} "
                "under it. Unpin it or, if it is meant to last, allocate it before the loop and "
                "call mark_step_boundary()."
            )
