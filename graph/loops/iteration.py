"""Records one iteration of a body, forward and backward, and plans its memory.

Nothing here depends on the length, so one plan serves every length.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graph.check.walker import CheckedWalker
from graph.compile.ir import HOST, KEEP, LOOP, Buffer, Trace, relocated
from graph.compile.passes.simplify import remove_dead, share_common_subexpressions
from graph.compile.plan.plan import pack, simplified
from graph.compile.record.tracer import Tracer
from graph.compile.replay.loop import Body, Port, port_like
from graph.core.context import Mode
from graph.core.gradients import GradientSums
from graph.core.op import Weak
from graph.core.saver import SavedTensors
from graph.core.state import State
from graph.core.walker import Walker
from graph.engines.base import Engine
from graph.engines.dtypes import INT64, widened
from graph.engines.errors import GraphError
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Shape, Spec, Tensor
from graph.loops.body import BodyGraph, WantedGradients


class Given(NamedTuple):
    """A tensor as one iteration sees it."""

    shape: Shape
    dtype: np.dtype
    weak: bool = False


class Iteration:
    """`given` has a `Given` or a number for each operand.

    An iteration updates the carry in place, and so its gradient. What forward saves lies in
    `frame`, of which each iteration has its own. All other temporaries lie in `work`.
    """

    def __init__(
        self,
        graph: BodyGraph,
        engine: Engine,
        given: Sequence[Any],
        wanted: WantedGradients,
        mode: Mode,
    ) -> None:
        self.wanted, self.graph = wanted, graph
        self.operands = {i: port_like(x) for i, x in enumerate(given) if isinstance(x, Given)}
        self.ys: dict[int, Tensor] = {}
        self.y_grads: dict[int, Tensor] = {}
        self.grads = {i: port_like(given[i]) for i in (*wanted.carry, *wanted.xs)}
        """By operand. That of an outer value is a sum over the iterations, and so is not narrow."""
        for i in wanted.outer:
            self.grads[i] = port_like(Spec(given[i].shape, widened(given[i].dtype)))
        saved, tracer = SavedTensors(engine.arena), Tracer(engine)
        # A tracer's saves hold no blocks, so the recording can use the set that runs will use.
        walker = (_CheckedBodyWalker if mode.checks else _BodyWalker)(graph, tracer, saved)
        try:
            self.results = self._record_forward(walker, tracer, given, mode)
            """The specs of the next carry and of the ys."""
            tracer.instructions.append(Launch(KEEP, (), (), phase=Phase.BACKWARD))
            if self.grads:
                self._record_backward(walker, tracer)
        finally:
            saved.release()
        trace = share_common_subexpressions(Trace(tracer.instructions, (), ()))
        trace = simplified(remove_dead(trace))
        forward, backward = self._place(trace)
        calls = any(map(_calls_python, trace.instructions))
        self.forward = Body(forward, engine, saved if calls else None, keeps=bool(self.grads))
        self.backward = Body(backward, engine, saved if calls else None)

    def _record_forward(
        self, walker: _BodyWalker, tracer: Tracer, given: Sequence[Any], mode: Mode
    ) -> list[Spec]:
        graph, own = self.graph, walker.own
        operands = list(given)
        for i, t in self.operands.items():
            if i in graph.carry:  # the next carry will overwrite this one
                operands[i] = own.copy(own.empty(*t.spec), t)
            else:
                operands[i] = t.retyped(Weak) if given[i].weak else t
        results = walker.iterate(operands, self.wanted, mode)
        for i in graph.carry:
            if results[i].shape != given[i].shape:
                part = f"part {i} of the carry" if len(graph.carry) > 1 else "the carry"
                raise GraphError(
                    f"{part} starts with shape {given[i].shape}, but the body returns "
                    f"{results[i].shape}: it must keep its shape, so start it with that one"
                )
        for i in graph.ys:
            self.ys[i] = own.copy(port_like(results[i]), results[i])
        for i in graph.carry:
            own.copy(self.operands[i], results[i])
        return [result.spec for result in results]

    def _record_backward(self, walker: _BodyWalker, tracer: Tracer) -> None:
        graph, own, wanted = self.graph, walker.own, self.wanted
        tracer.phase, sums = Phase.BACKWARD, GradientSums()
        for i in wanted.carry:
            seed = own.copy(own.empty(*self.results[i]), self.grads[i])
            sums.add(own, graph.result_slots[i], seed)
        for i in wanted.ys:
            self.y_grads[i] = port_like(self.results[i])
            sums.add(own, graph.result_slots[i], self.y_grads[i])
        walker.propagate(sums)
        grads = {i: sums.take(own, graph.operand_slots[i]) for i in (*wanted.xs, *wanted.carry)}
        for i in wanted.outer:
            sums.add_into(own, graph.operand_slots[i], self.grads[i])
        for i, grad in grads.items():
            own.copy(self.grads[i], 0 if grad is None else grad)

    def _place(self, trace: Trace) -> tuple[list[Launch], list[Launch]]:
        """Gives each buffer a place in `frame` or `work`, and splits forward from backward."""
        cut = [it.kernel for it in trace.instructions].index(KEEP)
        spans = trace.lifetimes()
        self.frame, self.work = Port(0), Port(0)
        places: dict[Buffer, tuple[Port, int]] = {}
        for buffer, (first, last) in spans.items():
            if first < cut < last:
                places[buffer] = self.frame, self.frame.nbytes
                self.frame.nbytes += buffer.footprint
        offsets, self.work.nbytes = pack({it: spans[it] for it in spans if it not in places})
        places |= {buffer: (self.work, start) for buffer, start in offsets.items()}
        code = [relocated(it, places) for it in trace.instructions]
        return code[:cut], code[cut + 1 :]


def _calls_python(it: Launch) -> bool:
    if it.kernel == LOOP:
        return any(map(_calls_python, it.params[0].body.launches))
    return it.kernel == HOST


class _BodyWalker(Walker):
    """A body has several roots, and takes its mode and its key from the loop."""

    def __init__(self, graph: BodyGraph, tracer: Tracer, saved: SavedTensors) -> None:
        super().__init__(graph.schedule, tracer, saved, State((2,), INT64))
        self._graph = graph
        for ctx, node in zip(self.contexts, graph.schedule.nodes):
            if node.op.random:
                ctx.stream = graph.streams[node.op.random_source]

    def iterate(self, operands: Sequence[Any], wanted: WantedGradients, mode: Mode) -> list[Tensor]:
        graph, shared = self._graph, self.shared
        shared.training, shared.evaluating, shared.lean, _ = mode
        shared.key = operands[graph.xs[-1]] if graph.streams else None
        self.roots = [graph.result_slots[i] for i in (*wanted.carry, *wanted.ys)]
        leaves = [graph.operand_slots[i] for i in (*wanted.carry, *wanted.xs, *wanted.outer)]
        self._find_needs(frozenset(leaves))
        slots = self._lasting_leaves() | dict(zip(graph.operand_slots, operands))
        results, deferred = self._finish(slots, 0, False)
        if deferred:
            raise GraphError(
                f"{deferred[0].label} updates running statistics, which a body cannot do: hold its "
                "module in eval(), keep no statistics, or normalise outside the scan"
            )
        return results[: len(graph.results)]


class _CheckedBodyWalker(_BodyWalker, CheckedWalker):
    _checks_results = False  # they are the scan's, which the walker around it looks at
