"""Decides which shapes are worth recording, and which plans a graph or a step keeps."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

MAX_PLANS = 32
MAX_INSTRUCTIONS = 8192
"""A compiled step keeps further plans only while all together have fewer instructions."""
_MAX_SIGHTINGS, _MAX_DROPPED = 256, 1024
# Recording costs as much as a few walks. While there is room, shapes that have come twice are
# likely to come again. To replace a plan, they must come many times while that plan lies unused,
# so that a loop over more shapes than there is room for does not record for ever.
_TO_RECORD, _TO_REPLACE = 2, 16


@dataclass(slots=True)
class _Sighting:
    since: int
    """The count of all walks when its own count began."""
    results: Any
    needed: int = _TO_RECORD
    walks: int = 0


class PlanCache:
    """A key that has no plan is walked, and counted. Whoever runs a plan sets its `last_used` to
    `walks`, which is the cache's clock."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Any] = {}
        self.walks = 0
        self._sightings: OrderedDict[Hashable, _Sighting] = OrderedDict()

    def clear(self) -> None:
        self.plans.clear()
        self._sightings.clear()

    def walked(self, key: Hashable, results: Any) -> None:
        """Counts a walk. `results` are the shapes that custom nodes gave: if they follow the data
        and not the inputs' shapes, the count starts again."""
        self.walks += 1
        seen = self._sightings.pop(key, None)
        if seen is None or seen.results != results:
            seen = _Sighting(self.walks, results, seen.needed if seen else _TO_RECORD)
        seen.walks += 1
        self._sightings[key] = seen
        if len(self._sightings) > _MAX_SIGHTINGS:
            self._sightings.popitem(last=False)

    def due(self, key: Hashable) -> Any:
        """If this call should record a plan, the `results` of the walks before it. Else None."""
        seen = self._sightings.get(key)
        if seen is None or seen.walks + 1 < seen.needed:
            return None
        if len(self.plans) == MAX_PLANS:
            if seen.walks + 1 < _TO_REPLACE:
                return None
            if self.plans[self._least_recent()].last_used >= seen.since:
                seen.since, seen.walks = self.walks + 1, 0
                return None
        return seen.results

    def add(self, key: Hashable, plan: Any) -> None:
        self._sightings.pop(key, None)
        if len(self.plans) == MAX_PLANS:
            del self.plans[self._least_recent()]
        self.plans[key] = plan

    def postpone(self, key: Hashable) -> None:
        """Drops a plan that did not hold, and asks for many walks that agree before the next."""
        self.plans.pop(key, None)
        self._sightings[key] = _Sighting(self.walks, None, _TO_REPLACE)

    def _least_recent(self) -> Hashable:
        return min(self.plans, key=lambda key: self.plans[key].last_used)


class RecentPlans(dict[Hashable, Any]):
    """A compiled step's entries, each with a `plan` and a `last_used`. It makes room for one more
    when a plan that it dropped is needed again, so shapes that never recur cost no memory."""

    def __init__(self) -> None:
        self._dropped = deque[Hashable](maxlen=_MAX_DROPPED)

    def add(self, key: Hashable, entry: Any) -> bool:
        """Returns whether it dropped the least recently used."""
        full = len(self) >= MAX_PLANS and not (key in self._dropped and self._is_small())
        if full:
            self._dropped.append(oldest := min(self, key=lambda it: self[it].last_used))
            del self[oldest]
        self[key] = entry
        return full

    def _is_small(self) -> bool:
        # Each plan counts for one more, since it may have no instruction.
        return sum([len(it.plan.trace.instructions) + 1 for it in self.values()]) < MAX_INSTRUCTIONS
