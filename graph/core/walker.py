"""The one walker of a schedule. Under a real engine it executes; under the tracer it compiles."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from graph.core.access import statistics
from graph.core.context import Context, Pass
from graph.core.gradients import GradientSums, densify
from graph.core.op import Op, result_type
from graph.core.parallel import run_when_ready
from graph.core.rows import Coalesce, leaf_gradient
from graph.core.saver import SavedTensors, Saver
from graph.core.schedule import Schedule, Segment, node_label
from graph.core.state import State
from graph.core.updates import assignments, check_one_writer
from graph.engines.base import Engine
from graph.engines.dtypes import INT64, is_float
from graph.engines.errors import blame
from graph.engines.launch import Launch
from graph.engines.program import single
from graph.engines.tensor import Tensor


class ResumePoint(NamedTuple):
    """All that the walker needs to go on with a forward pass, just after a node."""

    node: int
    slots: dict[int, Any]
    """The values that are still to be read, but for parameters and constants."""
    key: Tensor | None
    deferred: dict[int, list[Launch]]


class Walker:
    """A tensor's block is freed when the last view of it goes, so the walker frees a value by
    dropping it from its slot. The caller releases the saved tensors when a pass fails or is over.

    `storage` is the engine that holds parameters and other lasting state: `engine`, unless that
    is a tracer. `rng` holds (seed, counter).
    """

    _checks = False
    coalesce: Coalesce | None = None

    def __init__(
        self,
        schedule: Schedule,
        engine: Engine,
        saved: SavedTensors,
        rng: State,
        storage: Engine | None = None,
    ) -> None:
        self.schedule, self._rng, self._storage = schedule, rng, storage or engine
        self._saved, self.shared = saved, Pass()
        self._copied = schedule.changed_at_commit | statistics(schedule)
        self.shared.storage, self.shared.checks = self._storage, self._checks
        self.commits_early = True
        """Whether forward's launches are committed before backward runs, or only after it."""
        self.rank, self.ranks = 0, 1
        """Ranks take turns at the random counter, as if one process made all their calls."""
        self.contexts = [
            Context(
                node.op, engine, Saver(saved, node.label, index), self.shared, index, node.stream
            )
            for index, node in enumerate(schedule.nodes)
        ]
        for ctx, node in zip(self.contexts, schedule.nodes):
            ctx.scope = node.scope
        count = len(self.contexts)
        self.own = Context(Op(), engine, Saver(saved, "graph", count), self.shared, count)
        """The context for the walker's own work, outside any node."""
        segments = dict.fromkeys(segment for node in schedule.nodes for segment in node.segments)
        self._boundaries = {
            segment: Saver(saved, node_label("checkpoint", segment.start), key)
            for key, segment in enumerate(segments, count + 1)
        }
        self.roots = schedule.outputs[:1]
        """The slots from which backward may start. Set it before the first forward."""
        self._trainable: frozenset[int] | None = None
        self._needs: list[tuple[bool, ...]] = []
        self._active: set[Segment] = set()

    def forward(
        self,
        inputs: list[Tensor],
        trainable: frozenset[int],
        training: bool,
        parallel: bool = False,
    ) -> tuple[list[Tensor], list[Launch]]:
        """Returns the outputs, and the launches that must be committed if the pass is to count.
        It empties `inputs`, so that each is freed after its last use."""
        if trainable != self._trainable:
            self._find_needs(trainable)
        slots = self._lasting_leaves() | dict(zip(self.schedule.inputs, inputs))
        inputs.clear()
        self._start(training)
        return self._finish(slots, 0, parallel)

    def resume(
        self, point: ResumePoint, trainable: frozenset[int], training: bool
    ) -> tuple[list[Tensor], list[Launch]]:
        """Like `forward`, for a pass that a replay began. It empties `point.slots`."""
        self._find_needs(trainable)
        self.shared.training, self.shared.key = training, point.key
        self.shared.deferred, self.shared.evaluating = point.deferred, self.schedule.evaluating()
        slots = self._lasting_leaves() | point.slots
        point.slots.clear()
        for slot in self.schedule.nodes[point.node].last_uses:
            del slots[slot]
        return self._finish(slots, point.node + 1, False)

    def _finish(
        self, slots: dict[int, Any], start: int, parallel: bool
    ) -> tuple[list[Tensor], list[Launch]]:
        schedule = self.schedule
        try:
            if parallel:
                run, savers = partial(self._run, slots, 0), [ctx.saver for ctx in self.contexts]
                run_when_ready(schedule, slots, run, self._saved, savers)
            else:
                self._run_range(slots, start, len(schedule.nodes), 0)
            outputs = [self._as_tensor(slots[slot]) for slot in schedule.outputs]
            self._inspect_results(slots)
            by_node = self.shared.deferred
            deferred = [launch for index in sorted(by_node) for launch in by_node[index]]
            check_one_writer(schedule.updates, schedule.assigned, deferred)
            results = {parameter: slots[slot] for parameter, slot in schedule.assigned.items()}
            return outputs, assignments(self.own, results) + deferred
        finally:
            slots.clear()
            self.shared.deferred.clear()

    def _inspect_results(self, slots: dict[int, Any]) -> None:
        """For a subclass: every node has run, and nothing is committed yet."""

    def backward(self, seed: Tensor, wanted: Sequence[int]) -> list[Tensor | None]:
        """The contiguous gradients of the wanted slots; None where no path leads to one."""
        sums = GradientSums()
        sums.add(self.own, self.schedule.outputs[0], seed)
        del seed
        try:
            self.propagate(sums)
            leaves = [(slot, self.schedule.parameters.get(slot)) for slot in wanted]
            return [leaf_gradient(self.own, sums, *leaf, self.coalesce) for leaf in leaves]
        finally:
            sums.clear()
            self.shared.key = None

    def propagate(self, sums: GradientSums) -> None:
        """Runs backward from the gradients in `sums`, and leaves those of the leaves there."""
        self._backward_range(sums, 0, len(self.contexts), 0)

    def _find_needs(self, trainable: frozenset[int]) -> None:
        self._trainable = None
        nodes, paths = self.schedule.nodes, self.schedule.paths(trainable, self.roots)
        self._needs = []
        for node, ctx in zip(nodes, self.contexts):
            ctx.reached = tuple([slot in paths for slot in node.outputs])
            active = True in ctx.reached
            self._needs.append(tuple([active and slot in paths for slot in node.inputs]))
        self._active = {
            segment
            for node, needs in zip(nodes, self._needs)
            if any(needs)
            for segment in node.segments
        }
        self._trainable = trainable

    def _lasting_leaves(self) -> dict[int, Any]:
        schedule, storage = self.schedule, self._storage
        slots: dict[int, Any] = dict(schedule.literals)
        for slot, parameter in schedule.parameters.items():
            slots[slot] = parameter.state.on(storage)
        for slot, constant in schedule.constants.items():
            slots[slot] = constant.on(storage)
        if self.commits_early:
            self.shared.overwritten = {p.state.tensor.buffer for p in self._copied}
        return slots

    def _start(self, training: bool) -> None:
        self.shared.training, self.shared.key = training, None
        self.shared.evaluating = self.schedule.evaluating()
        self.shared.deferred.clear()
        if self.schedule.draws or (training and self.schedule.streams):
            # Backward redraws the masks, from a copy that later steps cannot advance.
            own, rng = self.own, self._rng.on(self._storage)
            key = self.shared.key = own.empty((2,), INT64)
            if self.rank:
                own.launch("arange", (turn := own.empty((2,), INT64),), (), (0, self.rank))
                own.map("add", key, rng, turn)
            else:
                own.copy(key, rng)
            if any(map(any, self._needs)):
                own.save(self.shared.key)
            counter = rng.narrow(0, 1, 1)
            own.defer("map", (counter,), (counter,), (single("add", INT64, (None, self.ranks)),))

    def _as_tensor(self, result: Any) -> Tensor:
        return (
            result if isinstance(result, Tensor) else self.own.full((), result_type(result), result)
        )

    def _run_range(self, slots: dict[int, Any], start: int, stop: int, depth: int) -> None:
        nodes = self.schedule.nodes
        for index in range(start, stop):
            self._run(slots, depth, index)
            for slot in nodes[index].last_uses:
                del slots[slot]

    def _run(self, slots: dict[int, Any], depth: int, index: int) -> None:
        """Runs one node, inside `depth` checkpoints that are being recomputed."""
        node, ctx = self.schedule.nodes[index], self.contexts[index]
        ctx.first_run, ctx.rerun = len(node.segments) > depth, depth > 0
        ctx.needs = needs = (False,) * len(node.inputs) if ctx.first_run else self._needs[index]
        ctx.saver.enabled = True in needs
        try:
            if ctx.first_run:
                self._save_boundary(slots, node.segments[depth], node.inputs)
            if len(node.outputs) == 1:
                slots[index] = ctx.forward([slots[slot] for slot in node.inputs])
            else:
                slots.update(zip(node.outputs, ctx.forward([slots[slot] for slot in node.inputs])))
        except Exception as error:
            blame(error, node.label, node.source)
            raise

    def _save_boundary(self, slots: dict[int, Any], segment: Segment, reads: Sequence[int]) -> None:
        """Saves what a node reads from outside its checkpoint, be it passed in or captured."""
        if segment in self._active:
            saver = self._boundaries[segment]
            for slot in reads:
                producer = self.schedule.producers[slot]
                outside = producer is None or not segment.start <= producer < segment.stop
                if outside and slot not in saver.inputs:
                    saver.save_input(slot, self.own.snapshot(slots[slot]))

    def _backward_range(self, sums: GradientSums, start: int, stop: int, depth: int) -> None:
        index = stop - 1
        while index >= start:
            segments = self.schedule.nodes[index].segments
            if len(segments) > depth:
                segment = segments[depth]
                if segment in self._active:
                    self._recompute(segment, depth + 1)
                    self._backward_range(sums, segment.start, segment.stop, depth + 1)
                index = segment.start
            elif True in self._needs[index]:
                self._backward_node(sums, index)
            index -= 1

    def _recompute(self, segment: Segment, depth: int) -> None:
        saver = self._boundaries[segment]
        try:
            self._run_range(dict(saver.inputs), segment.start, segment.stop, depth)
        finally:
            self.shared.deferred.clear()  # running statistics were updated by the first run
        saver.release()

    def _backward_node(self, sums: GradientSums, index: int) -> None:
        node, ctx = self.schedule.nodes[index], self.contexts[index]
        try:
            taken = [sums.take(ctx, slot) for slot in node.outputs]
            if taken.count(None) == len(taken):
                grads: Sequence[Any] = ()
            else:
                grads = ctx.backward(taken[0] if len(taken) == 1 else tuple(taken))
            ctx.saver.release()
            assert ctx.given is not None
            for slot, needed, given, result in zip(node.inputs, ctx.needs, ctx.given, grads):
                if needed and result is not None and is_float(given[1]):
                    if not isinstance(result, Tensor) and result.spec.dtype != given[1]:
                        result = densify(ctx, [result])
                    if isinstance(result, Tensor):
                        result = ctx.cast(result, given[1])
                    sums.add(ctx, slot, result)
        except Exception as error:
            blame(error, f"the backward of {node.label}", node.source)
            raise
