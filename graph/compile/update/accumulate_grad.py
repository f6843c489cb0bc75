"""Adds gradients into `.grad`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from operator import attrgetter
from threading import RLock
from typing import Any

import numpy as np

from graph.compile.record.recorder import Gradients, Recorder
from graph.compile.replay.commits import CommitCache
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.core.transaction import begin_commit
from graph.engines.base import Engine
from graph.engines.dtypes import widened
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor

_grad_state = attrgetter("grad_state")
_lock = RLock()
"""Backward passes run side by side, and take turns only to add into `.grad`. An engine's own
lock comes first, since a compiled step holds that already."""


def accumulation(
    sums: Sequence[Tensor], grads: Sequence[Tensor], adds: Sequence[bool]
) -> list[Launch]:
    """Launches that assign or add each contiguous gradient to its sum: one per compute dtype."""
    groups: dict[np.dtype, list[tuple[Tensor, Tensor, int]]] = {}
    for total, grad, add in zip(sums, grads, adds):
        groups.setdefault(widened(total.dtype), []).append((total, grad, int(add)))
    columns = [tuple(zip(*group)) for group in groups.values()]
    return [Launch("accumulate", outs, ins, params, "gradients") for outs, ins, params in columns]


class AccumulateGrad:
    """Adds gradients into `.grad`, all at once, so that a failed pass adds none."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._cache = CommitCache(max_keys=64)

    def __call__(self, recorder: Recorder, grads: Gradients) -> Gradients:
        """As a compiled step's transform. It calls Python, since users replace `.grad` at will."""
        parameters = tuple(grads)

        def add(_: Engine, *tensors: Tensor) -> list[Tensor]:
            self.add_tensors(parameters, tensors)
            return []

        recorder.tracer.phase = Phase.UPDATE
        recorder.tracer.call(add, list(grads.values()), list, "gradients")
        return {}

    def add_tensors(self, parameters: tuple[Parameter, ...], grads: Sequence[Tensor]) -> None:
        with self._engine.one_pass(), _lock:
            self._add(parameters, [t.buffer for t in grads], tuple([t.offset for t in grads]))

    def lend(self, parameters: Sequence[Parameter]) -> dict[Parameter, State]:
        """Takes the memory of the last gradient from each of these that has none now. A pass can
        write the next one straight there, since nobody sees it until `adopt`."""
        here, lent = self._engine.location, {}
        with _lock:
            for p in parameters:
                if p.grad_state is None and (spare := p.spare_grad) and spare.location == here:
                    lent[p], p.spare_grad = spare, None
        return lent

    def adopt(
        self,
        lent: dict[Parameter, State],
        parameters: tuple[Parameter, ...],
        buffers: list[Any],
        offsets: tuple[int, ...],
    ) -> None:
        """Like `add_tensors`, where some of the buffers are those of `lend`."""
        # A custom node or another thread may have given one of them a gradient meanwhile.
        with _lock:
            if len(lent) == len(parameters) and not any(map(_grad_state, lent)):
                begin_commit()
                return self._assign(lent)
        with self._engine.one_pass(), _lock:
            ready = {p: state for p, state in lent.items() if p.grad_state is None}
            if rest := [row for row in zip(parameters, buffers, offsets) if row[0] not in ready]:
                self._add(*zip(*rest))
            else:
                begin_commit()
            self._assign(ready)

    def _assign(self, grads: dict[Parameter, State]) -> None:
        for parameter, state in grads.items():
            parameter.grad_state = parameter.spare_grad = state
            state.engine, parameter.grad_waits = self._engine, True

    def _add(
        self, parameters: tuple[Parameter, ...], buffers: Sequence[Any], offsets: tuple[int, ...]
    ) -> None:
        """Each gradient lies, contiguous, at its offset in its buffer."""
        engine, here, machine = self._engine, self._engine.location, self._engine.machine()
        # Each is read once, since another thread's `zero_grad` may drop it at any time.
        earlier = [p.grad_state for p in parameters]
        adds = tuple([state is not None for state in earlier])
        key = parameters, offsets, adds, machine
        states = [s or p.spare_grad or self._new_grad(p) for p, s in zip(parameters, earlier)]
        sums = [s.tensor if s.location == here else s.on(engine) for s in states]
        if replay := self._cache.get(key):
            replay([*[total.buffer for total in sums], *buffers])
        else:
            n, rows = len(sums), zip(sums, buffers, offsets)
            grads = [Tensor(at, offset, t.shape, t.strides, t.dtype) for t, at, offset in rows]
            self._cache.commit(
                key, engine, machine, lambda _, t: accumulation(t[:n], t[n:], adds), sums + grads
            )
        for parameter, state, added in zip(parameters, states, adds):
            state.engine, parameter.grad_waits = engine, True
            if not added:
                parameter.grad_state = state

    def _new_grad(self, parameter: Parameter) -> State:
        parameter.spare_grad = State(parameter.shape, parameter.dtype, self._engine)
        return parameter.spare_grad


def _after_fork() -> None:
    """A thread that held the lock does not exist in a forked child."""
    global _lock
    _lock = RLock()


os.register_at_fork(after_in_child=_after_fork)
