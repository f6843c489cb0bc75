"""Decides which of a graph's shapes are worth recording, and keeps a bounded number of plans."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

MAX_PLANS = 64
_MAX_SIGHTINGS = 256
# Recording costs as much as a few walks. While there is room, shapes that have come twice are
# likely to come again. To push another plan out, they must come often enough to repay the cost.
_TO_RECORD, _TO_EVICT = 2, 16


class _Sighting(NamedTuple):
    extra_walks: int
    """How many more than usual it needs before it is recorded."""
    walks: int
    results: Any


class PlanCache:
    """`plans` has the most recently used last. A key that has no plan is walked, and counted."""

    def __init__(self) -> None:
        self.plans: OrderedDict[Hashable, Any] = OrderedDict()
        self._sightings: OrderedDict[Hashable, _Sighting] = OrderedDict()

    def clear(self) -> None:
        self.plans.clear()
        self._sightings.clear()

    def walked(self, key: Hashable, results: Any) -> None:
        """Counts a walk. `results` are the shapes that custom nodes gave: if they follow the data
        and not the inputs' shapes, the count starts again."""
        extra, walks, earlier = self._sightings.pop(key, (0, 0, results))
        self._sightings[key] = _Sighting(extra, walks + 1 if earlier == results else 1, results)
        if len(self._sightings) > _MAX_SIGHTINGS:
            self._sightings.popitem(last=False)

    def due(self, key: Hashable) -> Any:
        """If this call should record a plan, the `results` of the walks before it. Else None."""
        if (seen := self._sightings.get(key)) is None:
            return None
        needed = _TO_RECORD if len(self.plans) < MAX_PLANS else _TO_EVICT
        return seen.results if seen.walks + 1 >= needed + seen.extra_walks else None

    def add(self, key: Hashable, plan: Any) -> None:
        self._sightings.pop(key, None)
        self.plans[key] = plan
        if len(self.plans) > MAX_PLANS:
            self.plans.popitem(last=False)

    def postpone(self, key: Hashable) -> None:
        """Drops a plan that did not hold, and asks for many like walks before the next."""
        self.plans.pop(key, None)
        self._sightings[key] = _Sighting(_TO_EVICT, 0, None)
