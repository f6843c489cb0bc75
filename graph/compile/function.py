"""A graph as a differentiable function of memory that its caller owns.

Inputs are read where they lie, and outputs and gradients are written where the caller says. Each
forward returns its own saves, so several may wait for their backward at once.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from graph.compile.ir import PIN, UNPIN, Buffer, Trace, buffers, lasting
from graph.compile.leased import exposed_buffers, without_empty_saves
from graph.compile.passes.simplify import remove_dead, share_common_subexpressions
from graph.compile.plan.plan import optimize
from graph.compile.record.tracer import Tracer
from graph.compile.replay.executable import WHOLE_STEP, EntryPoint, Executable
from graph.compile.replay.loop import Port
from graph.core.collector import collecting_rarely
from graph.core.context import Context
from graph.core.gradients import GradientSums
from graph.core.guard import Guard
from graph.core.saver import SavedTensors
from graph.core.schedule import Schedule
from graph.core.state import State
from graph.core.value import Value
from graph.core.walker import Walker
from graph.engines import runs
from graph.engines.dtypes import INT64
from graph.engines.errors import GraphError
from graph.engines.launch import Phase
from graph.engines.native import NativeEngine
from graph.engines.tensor import Shape, Tensor, row_major

_MAX_BACKWARDS = 16
_plans: weakref.WeakSet[FunctionPlan] = weakref.WeakSet()

Cotangents = tuple[Shape | None, ...]
"""For each output, the strides of its gradient, or None if it has none."""


class Layout(NamedTuple):
    """How a tensor lies in the caller's memory. Strides count elements, and none is negative."""

    shape: Shape
    strides: Shape
    dtype: np.dtype

    def over(self, kind: type[Port | Buffer], *label: str) -> Tensor:
        """A tensor over a new buffer of that kind, for which each call gives an address."""
        if 0 in self.shape:  # its address may be null, which a kernel takes for a missing operand
            return Tensor.of(np.empty(self.shape, self.dtype))
        span = 1 + sum([(n - 1) * stride for n, stride in zip(self.shape, self.strides)])
        dense = row_major(self.shape)
        strides = [d if n == 1 else s for n, s, d in zip(self.shape, self.strides, dense)]
        buffer = kind(span * self.dtype.itemsize, *label)
        return Tensor(buffer, 0, self.shape, tuple(strides), self.dtype)


class Backward(NamedTuple):
    """The backward pass from one set of cotangents."""

    reached: list[int]
    """The positions of the inputs that get a gradient, which is contiguous."""
    run: EntryPoint
    empty_registers: list[None]


class FunctionPlan:
    """One set of layouts. Gradients flow from the outputs at the positions `roots` to the inputs at
    the positions `wanted`. Any thread may call it, and calls take turns."""

    @collecting_rarely
    def __init__(
        self,
        engine: NativeEngine,
        inputs: Sequence[tuple[Value | None, Layout]],
        outputs: Sequence[tuple[Value, Layout]],
        wanted: Collection[int] = (),
        roots: Collection[int] = (),
    ) -> None:
        self._engine, self._provenance = engine, engine.provenance()
        self._machine, self._running = engine.machine(), SavedTensors(engine.arena)
        self._guard, self._lock = Guard(self._running), RLock()
        _plans.add(self)
        self._schedule = schedule = Schedule([value for value, _ in outputs])
        self.draws = schedule.streams > 0
        """Whether forward needs a seed."""
        self._rng, self._tracer = State((2,), INT64, engine), Tracer(engine)
        self._tracer.leases = True
        self._walker = Walker(schedule, self._tracer, self._running, self._rng, engine)
        self._layouts = [layout for _, layout in outputs]
        self._backwards: dict[Cotangents, Backward] = {}
        try:
            self._record_forward(inputs, wanted, roots)
        finally:
            self._running.release()

    def forward(self, addresses: list[int], seed: int = 0) -> SavedTensors:
        """Takes the addresses of the inputs and then of the outputs. The pins that it returns last
        until they are dropped or a backward uses them up."""
        with self._lock:
            return self._guard.run(self._forward, addresses, seed)

    def backward_from(self, cotangents: Cotangents) -> Backward:
        if (found := self._backwards.get(cotangents)) is None:
            with self._lock:
                found = self._guard.run(self._record_backward, cotangents)
        return found

    def backward(
        self, plan: Backward, saves: SavedTensors, addresses: list[int], retain: bool = False
    ) -> None:
        """Takes the addresses of the `saved_inputs`, of the cotangents that are present, and of the
        gradients that `plan` reaches. It empties `saves`, unless it is to `retain` them."""
        with self._lock:
            self._guard.run(self._backward, plan, saves.copy() if retain else saves, addresses)

    def _forward(self, addresses: list[int], seed: int) -> SavedTensors:
        running, saves = self._running, SavedTensors(self._engine.arena)
        if self.draws:
            self._rng.array[:] = seed, 0
        if runs.latest is not self._provenance:
            self._engine.announce(self._provenance)
        running.frame += addresses
        running.frame += self._empty_registers
        self._run_forward(running.frame, ())
        saves.frame = running.frame[len(addresses) : len(addresses) + len(self._carried)]
        running.blocks.clear()  # of a custom node's own blocks, only those that it saved stay
        saves.take_from(running)
        running.frame.clear()
        return saves

    def _backward(self, plan: Backward, saves: SavedTensors, addresses: list[int]) -> None:
        running = self._running
        running.take_from(saves)
        running.frame += addresses
        running.frame += saves.frame
        running.frame += plan.empty_registers
        saves.frame.clear()
        plan.run(running.frame, ())
        running.release()

    def _record_forward(
        self,
        inputs: Sequence[tuple[Value | None, Layout]],
        wanted: Collection[int],
        roots: Collection[int],
    ) -> None:
        schedule, walker, tracer = self._schedule, self._walker, self._tracer
        borrowed = [layout.over(Port) for _, layout in inputs]
        positions = {id(leaf): position for position, (leaf, _) in enumerate(inputs)}
        slots = {positions[id(leaf)]: slot for slot, leaf in schedule.inputs.items()}
        self._wanted = {i: (slots[i], borrowed[i].spec) for i in sorted(wanted) if i in slots}
        self._running.recorder = tracer
        walker.roots = [schedule.outputs[position] for position in roots]
        trainable = frozenset([slot for slot, _ in self._wanted.values()])
        results, updates = walker.forward([borrowed[i] for i in slots], trainable, True)
        trace = self._with_outputs(results, self._layouts)
        tracer.commit(updates)
        self._recorded, self._key = self._running.copy(), walker.shared.key

        pinned: dict[Any, list[Any]] = {}
        for it in trace.instructions:
            if it.kernel == PIN:
                pinned.setdefault(it.params[0].key, []).extend(it.ins)
            elif it.kernel == UNPIN:
                pinned.pop(it.params[0].key, None)
        items = [item for kept in pinned.values() for item in kept]
        self._carried = [*dict.fromkeys(buffers(items))]
        read = set(lasting(items))
        self.saved_inputs = [i for i, t in enumerate(borrowed) if t.buffer in read]
        """The positions of the inputs that backward reads, which must not change until then."""
        self._saved_ports = [borrowed[i].buffer for i in self.saved_inputs]
        self._run_forward, self._empty_registers = self._assemble(
            trace, [t.buffer for t in borrowed]
        )

    @collecting_rarely
    def _record_backward(self, cotangents: Cotangents) -> Backward:
        walker, tracer, sums = self._walker, self._tracer, GradientSums()
        self._running.take_from(self._recorded.copy())
        self._running.recorder, walker.shared.key = tracer, self._key
        tracer.instructions, tracer.phase = [], Phase.BACKWARD
        ports = list(self._saved_ports)
        for slot, layout, strides in zip(self._schedule.outputs, self._layouts, cotangents):
            if strides is not None:
                cotangent = layout._replace(strides=strides).over(Port)
                sums.add(walker.own, slot, cotangent)
                ports.append(cotangent.buffer)
        walker.propagate(sums)
        grads, reached = [], {}
        for position, (slot, (shape, dtype)) in self._wanted.items():
            if (grad := sums.take(walker.own, slot)) is not None:
                grads.append(grad)
                reached[position] = Layout(shape, row_major(shape), dtype)
        trace = self._with_outputs(grads, list(reached.values()), self._carried)
        self._running.release()
        run, empty_registers = self._assemble(trace, ports)
        if len(self._backwards) == _MAX_BACKWARDS:
            del self._backwards[next(iter(self._backwards))]
        backward = Backward([*reached], run, empty_registers[len(self._carried) :])
        self._backwards[cotangents] = backward
        return backward

    def _with_outputs(
        self, results: Sequence[Tensor], layouts: Sequence[Layout], earlier: Collection[Buffer] = ()
    ) -> Trace:
        """What the tracer has, with outputs whose buffers can be the caller's memory. A result is
        copied only if it lies otherwise, or if something else needs its buffer."""
        code = self._tracer.instructions
        taken, outputs = exposed_buffers(Trace(code, (), ())).union(earlier), []
        for result, layout in zip(results, layouts):
            if result.shape != layout.shape:
                raise GraphError(f"a result has shape {result.shape}, and must have {layout.shape}")
            target = layout.over(Buffer, "output")
            if result.buffer in taken or not _can_stand_for(result, target):
                _copy(self._walker.own, target, result)
                result = target
            taken.add(result.buffer)
            outputs.append(result)
        return Trace(code, (), tuple(outputs))

    def _assemble(self, trace: Trace, ports: list[Any]) -> tuple[EntryPoint, list[None]]:
        """The entry point, and what follows the addresses in its frame."""
        trace = remove_dead(share_common_subexpressions(without_empty_saves(trace)))
        spared = exposed_buffers(trace).union(self._carried)
        trace = optimize(trace, self._engine, spared, self._machine)
        given = [*ports, *[t.buffer for t in trace.outputs]]
        executable = Executable(
            replace(trace, outputs=()),
            self._engine,
            WHOLE_STEP,
            given=given,
            carried=self._carried,
            saved=self._running,
        )
        return executable.entries[0], [None] * (len(executable.registers) - len(given))


def _can_stand_for(result: Tensor, target: Tensor) -> bool:
    if type(result.buffer) is not Buffer or type(target.buffer) is not Buffer:
        return False
    strides = zip(result.shape, result.strides, target.strides)
    same = result.offset == 0 and all(n == 1 or a == b for n, a, b in strides)
    return same and (result.dtype, result.buffer.nbytes) == (target.dtype, target.buffer.nbytes)


def _copy(ctx: Context, target: Tensor, source: Tensor) -> None:
    """Along an axis of stride 0 the target has room for one element."""
    for axis, stride in enumerate(target.strides):
        if stride == 0 and target.size:
            target, source = target.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
    ctx.copy(target, source)


def _after_fork() -> None:
    """A thread that held a lock does not exist in a forked child."""
    for plan in _plans:
        if not plan._guard.caller:
            plan._lock = RLock()
            plan._running.release()


os.register_at_fork(after_in_child=_after_fork)
