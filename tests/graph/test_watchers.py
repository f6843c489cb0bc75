"""The version counters by which plans learn of a change."""

import gc

from graph.engines.watch import Watched, Watcher


def test_a_change_reaches_every_watcher_while_a_collection_drops_another():
    thing, thresholds = Watched(), gc.get_threshold()
    watchers = [Watcher([thing]) for _ in range(30)]  # too many for a tuple from the free list
    try:
        for allocations in range(1, 13):
            gc.collect(0)
            dead = Watcher([thing])
            dead.cycle = dead
            del dead
            gc.set_threshold(allocations)
            thing.changed()
            gc.set_threshold(*thresholds)
    finally:
        gc.set_threshold(*thresholds)
    assert {it.version for it in watchers} == {12}
