"""The lasting state that a schedule's passes read and write."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter, ne
from typing import Any

from graph.core.parameter import Parameter
from graph.core.schedule import Schedule, ScheduledNode
from graph.core.state import State
from graph.core.transaction import Access
from graph.core.value import Value
from graph.engines.errors import GraphError
from graph.engines.launch import Launch

_known = weakref.WeakKeyDictionary[Schedule, dict[Any, Access]]()
_value = attrgetter("value")


class Versions:
    """Finds a parameter that has changed between a forward and its backward."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = [*parameters]
        self._cells = [p.version.cell for p in self.parameters]

    def now(self) -> list[int]:
        return [*map(_value, self._cells)]

    def check(self, then: list[int]) -> None:
        if then != [*map(_value, self._cells)]:
            name = next(p.name for p, *it in zip(self.parameters, then, self.now()) if ne(*it))
            raise GraphError(
                f"parameter {name!r} was updated between forward and backward: run forward again"
            )


def statistics(schedule: Schedule) -> set[Parameter]:
    """The parameters that its nodes move when they train, as batch norm does its running ones."""
    return {p for node in schedule.nodes for p in _moved_by(schedule, node)}


def written_by(schedule: Schedule, commit: Sequence[Launch]) -> list[Parameter]:
    """The parameters that a forward changes, if these are the launches that it commits."""
    buffers = {t.buffer for it in commit for t in it.outs if t is not None}
    parameters = schedule.parameters.values()
    return [p for p in parameters if p in schedule.updates or p.state.tensor.buffer in buffers]


def custom_nodes(nodes: Iterable[ScheduledNode | Value]) -> list[Any]:
    """The users' nodes among these, and inside their loops."""
    return [it for node in nodes for it in getattr(node.op, "custom_nodes", ())]


def access_of(
    schedule: Schedule, rng: State, training: bool, trained: Iterable[Parameter] = ()
) -> Access:
    """What a pass reads and writes, with an update of `trained` after it. A custom node counts as
    written, since it has one saver at a time."""
    known, evaluating = _known.setdefault(schedule, {}), schedule.evaluating()
    if (training, evaluating) not in known:
        writes: list[object] = [*schedule.updates, *custom_nodes(schedule.nodes)]
        for node in schedule.nodes:
            forced = getattr(node.op, "training", None)
            if (training and node.scope not in evaluating) if forced is None else forced:
                writes += _moved_by(schedule, node)
        if schedule.draws or (training and schedule.streams):
            writes.append(rng)
        known[training, evaluating] = Access(ids(schedule.parameters.values()), ids(writes))
    reads, written = known[training, evaluating]
    return Access(reads, written | ids(trained))


def ids(items: Iterable[object]) -> frozenset[int]:
    return frozenset(map(id, items))


def _moved_by(schedule: Schedule, node: ScheduledNode) -> Iterator[Parameter]:
    for position in getattr(node.op, "mutable", ()):
        if node.inputs[position] in schedule.parameters:
            yield schedule.parameters[node.inputs[position]]
