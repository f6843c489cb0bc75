"""Gradient accumulation, into `.grad` or over the calls of a compiled step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graph.compile.commits import CommitCache
from graph.compile.recorder import Gradients, Recorder
from graph.core.context import copy_program
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor


def accumulation(
    sums: Sequence[Tensor], grads: Sequence[Tensor], adds: Sequence[bool]
) -> list[Launch]:
    """Launches that assign or add each contiguous gradient to its sum: one for each dtype."""
    groups: dict[np.dtype, list[tuple[Tensor, Tensor, int]]] = {}
    for total, grad, add in zip(sums, grads, adds):
        groups.setdefault(total.dtype, []).append((total, grad, int(add)))
    columns = [tuple(zip(*group)) for group in groups.values()]
    return [Launch("accumulate", outs, ins, params, "gradients") for outs, ins, params in columns]


class AccumulateGrad:
    """Adds gradients into `.grad`, all at once, so that a failed pass adds none."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._cache = CommitCache(max_keys=64)

    def __call__(self, recorder: Recorder, grads: Gradients) -> Gradients:
        """As a stage of a compiled step. It is a call, since users replace `.grad` at will."""
        parameters = tuple(grads)

        def add(_: Engine, *tensors: Tensor) -> list[Tensor]:
            self.add_tensors(parameters, tensors)
            return []

        recorder.tracer.phase = Phase.UPDATE
        recorder.tracer.call(add, list(grads.values()), list, "gradients")
        return {}

    def add_tensors(self, parameters: tuple[Parameter, ...], grads: Sequence[Tensor]) -> None:
        self.add(parameters, [t.buffer for t in grads], tuple([t.offset for t in grads]))

    def lend(self, parameters: Sequence[Parameter]) -> dict[Parameter, State]:
        """Takes the memory of the last gradient from each of these that has none now. A pass can
        write the next one straight there, since nobody sees it until `adopt`."""
        here = self._engine.location
        lent = {
            p: p.spare_grad
            for p in parameters
            if p.grad_state is None and p.spare_grad is not None and p.spare_grad.location == here
        }
        for parameter in lent:
            parameter.spare_grad = None
        return lent

    def adopt(
        self,
        lent: dict[Parameter, State],
        parameters: tuple[Parameter, ...],
        buffers: list[Any],
        offsets: tuple[int, ...],
    ) -> None:
        """Like `add`, where some of the buffers are those of `lend`."""
        # A custom node or another thread may have given one of them a gradient meanwhile.
        ready = {p: state for p, state in lent.items() if p.grad_state is None}
        if len(ready) < len(parameters):
            rest = [row for row in zip(parameters, buffers, offsets) if row[0] not in ready]
            self.add(*zip(*rest))
        for parameter, state in ready.items():
            parameter.grad_state = parameter.spare_grad = state
            state.engine = self._engine

    def add(
        self, parameters: tuple[Parameter, ...], buffers: Sequence[Any], offsets: tuple[int, ...]
    ) -> None:
        """Each gradient lies, contiguous, at its offset in its buffer."""
        engine, here, machine = self._engine, self._engine.location, self._engine.provenance()
        adds = tuple([p.grad_state is not None for p in parameters])
        key = parameters, offsets, adds, machine.get("threads"), machine.get("isa")
        states = [p.grad_state or p.spare_grad or self._new_grad(p) for p in parameters]
        sums = [s.tensor if s.location == here else s.on(engine) for s in states]
        if replay := self._cache.get(key):
            replay([*[total.buffer for total in sums], *buffers])
        else:
            n, rows = len(sums), zip(sums, buffers, offsets)
            grads = [Tensor(at, offset, t.shape, t.strides, t.dtype) for t, at, offset in rows]
            self._cache.commit(
                key, engine, lambda _, t: accumulation(t[:n], t[n:], adds), sums + grads
            )
        for parameter, state in zip(parameters, states):
            parameter.grad_state, state.engine = state, engine

    def _new_grad(self, parameter: Parameter) -> State:
        parameter.spare_grad = State(parameter.shape, parameter.dtype, self._engine)
        return parameter.spare_grad


class MeanOverCalls:
    """A stage that keeps the gradients of each call but the last, and then passes on their sum
    with that call's, divided by the count of calls and ranks. A parameter that no call reached
    gets no gradient."""

    def __init__(self, parameters: Sequence[Parameter], ranks: int) -> None:
        self._parameters, self._ranks = parameters, ranks
        self._sums: dict[Parameter, State] = {}

    def __call__(self, recorder: Recorder, grads: Gradients) -> Gradients:
        ctx, waiting = recorder.ctx, recorder.variant.window.summed
        if not (divisor := recorder.variant.calls * self._ranks):
            sums = [self._sum(p, recorder.engine) for p in grads]
            adds = [p in waiting for p in grads]
            recorder.updates += accumulation(sums, list(grads.values()), adds)
            return {}
        earlier = {p: self._sum(p, recorder.engine) for p in self._parameters if p in waiting}
        means = {}
        for p, grad in (grads | {p: t for p, t in earlier.items() if p not in grads}).items():
            if p in grads and p in earlier:
                grad = ctx.map("add", ctx.empty(*grad.spec), earlier[p], grad)
            if divisor > 1:
                grad = ctx.map("divide", ctx.empty(*grad.spec), grad, divisor)
            means[p] = grad
        return means

    def _sum(self, parameter: Parameter, engine: Engine) -> Tensor:
        if parameter not in self._sums:
            self._sums[parameter] = State(parameter.shape, parameter.dtype, engine)
        return self._sums[parameter].tensor


class Snapshots:
    """Copies of the state that the calls before an update have changed, in case it is skipped."""

    def __init__(self) -> None:
        self._copies: dict[State, State] = {}

    def take(self, recorder: Recorder, states: Iterable[State]) -> None:
        """The launches go first in the trace, since a node may write its state in place."""
        for state in states:
            if state not in self._copies:
                self._copies[state] = State(*state.tensor.spec, recorder.engine)
            copy, program = self._copies[state].tensor, copy_program(state.tensor.dtype)
            launch = Launch("map", (copy,), (state.tensor,), (program,), "snapshot", Phase.FORWARD)
            recorder.tracer.instructions.insert(0, launch)

    def restore(self, states: Iterable[State]) -> None:
        for state in states:
            state.write(self._copies[state].read())
