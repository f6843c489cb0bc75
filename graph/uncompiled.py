"""Uncompiled forward and backward. New shapes are walked, and those that recur are replayed."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from graph.check.walker import CheckedWalker
from graph.compile.leased import LeasedPlan
from graph.compile.plan.cache import PlanCache
from graph.compile.record.recorder import Variant
from graph.compile.replay.calls import UnexpectedResults
from graph.compile.update.accumulate_grad import AccumulateGrad
from graph.core.access import Versions, statistics, written_by
from graph.core.custom import CustomOp
from graph.core.feeds import Feeds
from graph.core.guard import Guard
from graph.core.node import Node
from graph.core.saver import SavedTensors, Saver
from graph.core.schedule import Schedule
from graph.core.seed import as_seed, check_seed, first_spec
from graph.core.state import State, StateWatcher
from graph.core.transaction import begin_commit, is_outermost
from graph.core.walker import Walker
from graph.engines.base import Engine
from graph.engines.errors import BadIndexError, GraphError
from graph.engines.launch import Launch
from graph.engines.tensor import Spec, Tensor

# What backward must know of the forward before it: the plan if it was replayed, the first output's
# spec, the inputs' specs, the slots that want gradients, and the parameters' versions.
_Pending = tuple[LeasedPlan | None, Spec | None, tuple[Spec, ...], frozenset[int], list[int]]


class UncompiledGraph:
    """The base of `Graph`, which runs `_forward` and `_backward` inside the guard."""

    def __init__(
        self, schedule: Schedule, engine: Engine, rng: State, declared: Sequence[str], check: bool
    ) -> None:
        self.schedule, self.engine, self.rng = schedule, engine, rng
        self.feeds = Feeds(schedule, declared)
        self._saved = SavedTensors(engine.arena)
        self._guard = Guard(self._saved)
        self._check = check
        self._walker = (CheckedWalker if check else Walker)(self.schedule, engine, self._saved, rng)
        self._training = True
        self._pending: _Pending | None = None
        self._savers: dict[int, tuple[Node, Saver]] = {}
        self._custom: dict[int, Node] = {}
        for index, ctx in enumerate(self._walker.contexts):
            if isinstance(ctx.op, CustomOp):
                ctx.op.node.set_saver(ctx.saver)
                self._savers[id(ctx.op.node)] = ctx.op.node, ctx.saver
                self._custom[index] = ctx.op.node
        parameters = self.schedule.parameters.values()
        for parameter in parameters:
            engine.check_dtype(parameter.dtype, f"parameter {parameter.name!r}")
        for constant in self.schedule.constants.values():
            constant.check_for(engine)
        for parameter in parameters:
            parameter.state.on(engine)
        leaves: tuple[Any, ...] = (*parameters, *self.schedule.constants.values())
        self._watcher = StateWatcher([rng, *(leaf.state for leaf in leaves)], self.schedule.scopes)
        self._assumed: tuple[Any, ...] = ()
        self._trainable, self._evaluating = frozenset[int](), self.schedule.evaluating()
        self._moves = 0
        # Backward reads its own copies of running statistics, so those may move before it.
        copied = statistics(self.schedule).difference(schedule.updates)
        self._versions = Versions([p for p in parameters if p not in copied])
        self._cache = PlanCache()
        self._accumulate_grad = AccumulateGrad(engine)
        self._provenance: dict[str, Any] = {}
        # Nodes hold their savers, and may outlive the graph.
        weakref.finalize(self, self._saved.release).atexit = False

    def _release(self) -> None:
        self._pending = None
        self._saved.release()

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], parallel: bool) -> Any:
        engine, saved, plans = self.engine, self._saved, self._cache.plans
        self._pending = None
        saved.release()
        assumed = (
            self._watcher.version,
            *map(_requires_grad, self.schedule.inputs.values()),
            *map(_needs_inputs, self._custom.values()),
        )
        if assumed != self._assumed:
            self._revalidate(assumed)
        arrays, (specs, shapes) = self.feeds.bind(engine, args, kwargs)
        trainable, versions = self._trainable, self._versions.now()
        self._provenance = ran = engine.provenance()
        mode = self._training, self._evaluating
        key = shapes, mode, trainable, engine.machine()

        plan = mismatch = None
        if not (parallel or self._check):
            plan = plans.get(key) or self._record(key, specs)
        if plan is None:
            results, output = self._walk(arrays, specs, parallel)
            self._cache.walked(key, {i: self._walker.contexts[i].specs for i in self._custom})
        else:
            plan.last_used = self._cache.walks
            saved.frame += plan.empty_frame
            try:
                results, output = plan.forward(saved.frame, arrays), plan.output
            except UnexpectedResults as unexpected:
                mismatch = unexpected.with_traceback(None)
            except BadIndexError as error:
                self.schedule.add_source(error)
                raise
            if mismatch is not None:  # outside the `except`, or later errors would be chained to it
                self._cache.postpone(key)
                with engine.one_pass():
                    results, output = self._end_walk(*plan.hand_over(self._walker, mismatch))
                plan = None
        engine.announce(ran)
        if updates := self.schedule.updates:  # its own updates do not invalidate its backward
            versions = [n + (p in updates) for p, n in zip(self._versions.parameters, versions)]
        self._pending = plan, output, specs, trainable, versions
        return results[0] if len(results) == 1 else tuple(results)

    def _revalidate(self, assumed: tuple[Any, ...]) -> None:
        """Brings the state to this engine, and drops the plans that no longer hold."""
        self.schedule.check_changes()
        self.feeds.known.clear()  # an input that now requires a gradient is cast to a float
        self._watcher.place(self.engine)
        version, moves, customs = self._watcher.version, self._watcher.moves(), len(self._custom)
        if moves != self._moves or (customs and assumed[-customs:] != self._assumed[-customs:]):
            self._cache.clear()
        self._trainable, self._evaluating = self.schedule.trainable(), self.schedule.evaluating()
        self._moves, self._assumed = moves, (version, *assumed[1:])

    def _record(self, key: tuple[Any, ...], specs: tuple[Spec, ...]) -> LeasedPlan | None:
        if (custom_specs := self._cache.due(key)) is None:
            return None
        variant = Variant(specs, self._training, self._trainable)
        plan = LeasedPlan(
            self.schedule, self.engine, self._saved, self.rng, variant, custom_specs, key[-1]
        )
        self._cache.add(key, plan)
        return plan

    def _walk(
        self, arrays: Sequence[Any], specs: Sequence[Spec], parallel: bool
    ) -> tuple[list[Any], Spec | None]:
        upload, names = self.engine.memory.upload, self.feeds.names
        inputs = [
            upload(array, spec.dtype, name) for array, spec, name in zip(arrays, specs, names)
        ]
        with self.engine.one_pass():
            walked = self._walker.forward(inputs, self._trainable, self._training, parallel)
            return self._end_walk(*walked)

    def _end_walk(
        self, outputs: list[Tensor], updates: list[Launch]
    ) -> tuple[list[Any], Spec | None]:
        results = [np.empty(*output.spec) for output in outputs]
        self.engine.fetch([*zip(results, outputs)])
        if updates or self.schedule.updates:
            begin_commit()
            self.engine.commit(updates, [p.version for p in written_by(self.schedule, updates)])
        elif is_outermost(self):  # so that no late Ctrl-C leaves its saves pinned
            begin_commit()
        return results, first_spec(outputs)

    def _backward(self, grad: Any) -> dict[str, np.ndarray]:
        pending, self._pending = self._pending, None
        if pending is None:
            raise GraphError("backward needs a forward before it, and each forward serves only one")
        plan, output, specs, trainable, versions = pending
        self._versions.check(versions)
        output = check_seed(output, grad is not None)
        seed = as_seed(self.engine, grad, output)
        if plan is not None:
            return plan.backward(seed, self._accumulate_grad)
        return self._walk_backward(seed, output, specs, trainable)

    def _walk_backward(
        self, seed: Any, output: Spec, specs: Sequence[Spec], trainable: frozenset[int]
    ) -> dict[str, np.ndarray]:
        engine, parameters, wanted = self.engine, self.schedule.parameters, sorted(trainable)
        with engine.one_pass():
            tensors = self._walker.backward(
                engine.memory.upload(seed, output.dtype, "seed"), wanted
            )
            self._saved.release()
            grads = {slot: t for slot, t in zip(wanted, tensors) if t is not None}
            inputs = self.schedule.inputs
            arrays = {slot: np.zeros(*it) for slot, it in zip(inputs, specs) if slot in trainable}
            engine.fetch([(array, grads[slot]) for slot, array in arrays.items() if slot in grads])
        found = {inputs[slot].name: array for slot, array in arrays.items()}
        reached = {parameters[slot]: t for slot, t in grads.items() if slot in parameters}
        self._accumulate_grad.add_tensors(tuple(reached), list(reached.values()))
        return found


_requires_grad, _needs_inputs = attrgetter("requires_grad"), attrgetter("needs_inputs")
