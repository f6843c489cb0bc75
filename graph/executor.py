"""Graph: forward and backward. New shapes are walked, and those that recur are replayed."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import numpy as np

from arena import Arena
from graph.check.walker import CheckedWalker
from graph.compile.accumulation import AccumulateGrad
from graph.compile.cache import PlanCache
from graph.compile.calls import UnexpectedResults
from graph.compile.group import StepGroup
from graph.compile.leased import LeasedPlan
from graph.compile.recorder import Variant
from graph.compile.step import Step
from graph.compile.update import Updater
from graph.core.custom import CustomOp
from graph.core.feeds import Feeds, as_seed
from graph.core.guard import Guard
from graph.core.leaves import as_value
from graph.core.node import Node
from graph.core.parameter import Parameter
from graph.core.saver import SavedTensors, Saver
from graph.core.schedule import Schedule
from graph.core.state import State, StateWatcher
from graph.core.updates import as_updates
from graph.core.walker import Walker, check_seed, first_spec
from graph.distributed import Ranks, SharedState
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.engines.launch import Launch
from graph.engines.tensor import Spec, Tensor
from graph.report import GraphReport, report_saves

# What backward must know of the forward before it: the plan if it was replayed, the first output's
# spec, the inputs' specs, the slots that want gradients, and the parameters' versions.
_Pending = tuple[LeasedPlan | None, Spec | None, tuple[Spec, ...], frozenset[int], list[int]]


class Graph:
    """Made by `Builder.build`. It takes any shapes that its ops accept."""

    def __init__(
        self,
        outputs: Sequence[Any],
        engine: Engine,
        rng: State,
        declared: Sequence[str],
        check: bool = False,
        updates: Mapping[Any, Any] | None = None,
    ) -> None:
        updates = as_updates(updates)
        if len(outputs) == 1 and isinstance(outputs[0], tuple | list):
            outputs = outputs[0]
        if not (outputs or updates) or any(output is None for output in outputs):
            raise GraphError("a graph needs at least one output, and none of them may be None")
        self.engine, self.rng = engine, rng
        self.outputs = tuple(as_value(output) for output in outputs)
        self.schedule = Schedule(self.outputs, updates)
        self.feeds = Feeds(self.schedule, declared)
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
            parameter.state.on(engine)
        leaves: tuple[Any, ...] = (*parameters, *self.schedule.constants.values())
        self._watcher = StateWatcher([rng, *(leaf.state for leaf in leaves)], self.schedule.scopes)
        self._assumed: tuple[Any, ...] = ()
        self._trainable, self._evaluating = frozenset[int](), self.schedule.evaluating()
        self._moves = 0
        self._versions = [parameter.version.cell for parameter in parameters]
        self._updated = [parameter.version for parameter in updates]
        self._cache = PlanCache()
        self._accumulate_grad = AccumulateGrad(engine)
        self._provenance: dict[str, Any] = {}
        # Nodes hold their savers, and may outlive the graph.
        weakref.finalize(self, self._saved.release).atexit = False

    @property
    def arena(self) -> Arena:
        return self.engine.arena

    def _set_training(self, flag: bool) -> None:
        self._training = bool(flag)

    # Each compiled call reads it, and this getter is no Python function.
    training: Any = property(
        attrgetter("_training"),
        _set_training,
        doc="False switches dropout and batch norm to evaluation, in compiled steps too.",
    )

    def provenance(self) -> dict[str, Any]:
        """The `engine`, `device`, `isa` and `threads` of its last forward, or else of its next."""
        return dict(self._provenance or self.engine.provenance())

    def parameters(self) -> list[Parameter]:
        """Each trainable parameter once, in the order that they were created."""
        return [p for p in self.schedule.parameters.values() if p.requires_grad]

    def select(self, *values: Any, updates: Mapping[Any, Any] | None = None) -> Graph:
        """A graph of other outputs that needs only their inputs. It shares this one's arena,
        parameters and random state, and starts in its mode. Its only updates are those given."""
        selected = Graph(values, self.engine, self.rng, self.feeds.declared, self._check, updates)
        selected._training = self._training
        return selected

    def forward(self, /, *args: Any, parallel: bool = False, **inputs: Any) -> Any:
        """Runs on inputs given by name or in order. Returns an array, or a tuple for several
        outputs. With `parallel`, nodes whose inputs are ready run at once."""
        return self._guard.run(self._forward, args, inputs, parallel)

    def backward(self, grad: Any = None) -> dict[str, np.ndarray]:
        """Adds into each `Parameter.grad`, and returns the gradients of the inputs that asked for
        one. `grad` seeds the first output, and may be left out if that is a scalar."""
        return self._guard.run(self._backward, grad)

    def compile(
        self,
        optimizer: Updater | Sequence[Updater] | None = None,
        *,
        backward: bool = False,
        accumulate: int = 1,
        memory_budget: int | str | None = None,
        comm: Any = None,
        on_nonfinite: str | None = None,
    ) -> Step:
        """A callable with the same bits as the uncompiled calls, replayed from C.

        It runs forward only; with `backward`, it also adds into `.grad`; with an optimizer it is a
        whole training step, which updates with the mean gradient on every `accumulate`-th call.
        A list of optimizers may share out the parameters.
        With `memory_budget` it recomputes values until `step.plan.peak_bytes` fits. With `comm`, an
        mpi4py communicator or a torch.distributed process group, every rank compiles and calls it,
        and updates use their mean gradient.
        `on_nonfinite` is "raise", "skip" or "ignore". The first two leave all state as it was after
        the update before. By default a step that clips skips with a warning, and others ignore.
        """
        ranks = None if comm is None else Ranks(comm)
        with ranks.one_call() if ranks else nullcontext():
            group = StepGroup(
                self.engine,
                optimizer,
                backward=backward,
                accumulate=accumulate,
                memory_budget=memory_budget,
                on_nonfinite=on_nonfinite,
                replicas=ranks,
            )
            step = Step(self, group)
            if ranks and group.optimizer:
                model = dict.fromkeys([*self.schedule.parameters.values(), *group.optimizer.params])
                others = [self.rng, *group.optimizer.moments()]
                shared = [SharedState(p.state) for p in model], [*map(SharedState, others)]
                ranks.start(*shared, (group.accumulate, on_nonfinite))
                for parameter in model:
                    parameter.version.cell.value += 1
        return step

    def report(self) -> GraphReport:
        """The bytes that each node has saved, counting shared blocks once. Ask after forward."""
        return report_saves(self._saved)

    def save_for_backward(self, node: Node, *arrays: Any) -> None:
        """Saves on behalf of a node that the caller drives itself."""
        if not isinstance(node, Node):
            raise GraphError(f"save_for_backward takes a Node and then arrays, not {node!r}")
        if id(node) not in self._savers:
            self._savers[id(node)] = node, Saver(self._saved, node.name)
        saver = self._savers[id(node)][1]
        node.set_saver(saver)
        saver.enabled = True
        saver.save(*arrays)

    def saved_for_backward(self, node: Node) -> tuple[Any, ...]:
        return self._savers[id(node)][1].saved if id(node) in self._savers else ()

    def release_saved(self) -> None:
        """Unpins every node's set. The forward that saved them can no longer run backward."""
        self._guard.run(self._release)

    def _release(self) -> None:
        self._pending = None
        self._saved.release()

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], parallel: bool) -> Any:
        engine, saved, plans = self.engine, self._saved, self._cache.plans
        self._pending = None
        saved.release()
        arrays, (specs, shapes) = self.feeds.bind(engine, args, kwargs)
        assumed = (
            self._watcher.version,
            *map(_requires_grad, self.schedule.inputs.values()),
            *map(_needs_inputs, self._custom.values()),
        )
        if assumed != self._assumed:
            self._look_at_leaves(assumed)
        trainable, versions = self._trainable, [cell.value for cell in self._versions]
        self._provenance = ran = engine.provenance()
        mode = self._training, self._evaluating
        key = shapes, mode, trainable, ran.get("threads"), ran.get("isa")

        plan = surprise = None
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
                surprise = unexpected.with_traceback(None)
            if surprise is not None:  # outside the `except`, or later errors would be chained to it
                self._cache.postpone(key)
                with engine.one_pass():
                    results, output = self._end_walk(*plan.hand_over(self._walker, surprise))
                plan = None
        engine.announce(ran)
        if self._updated:  # its own updates do not disturb its backward
            parameters, updates = self.schedule.parameters.values(), self.schedule.updates
            versions = [version + (p in updates) for p, version in zip(parameters, versions)]
        self._pending = plan, output, specs, trainable, versions
        return results[0] if len(results) == 1 else tuple(results)

    def _look_at_leaves(self, assumed: tuple[Any, ...]) -> None:
        """Brings the state to this engine, and drops the plans that no longer hold."""
        self.schedule.check_updates()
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
        plan = LeasedPlan(self.schedule, self.engine, self._saved, self.rng, variant, custom_specs)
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
        self.engine.synchronize()
        results = [self.engine.memory.download(output) for output in outputs]
        if updates or self._updated:
            self.engine.commit(updates, self._updated)
        return results, first_spec(outputs)

    def _backward(self, grad: Any) -> dict[str, np.ndarray]:
        pending, self._pending = self._pending, None
        if pending is None:
            raise GraphError("backward needs a forward before it, and each forward serves only one")
        plan, output, specs, trainable, versions = pending
        if versions != [cell.value for cell in self._versions]:
            raise self._updated_since(versions)
        output = check_seed(output, grad is not None)
        seed = as_seed(self.engine, grad, output)
        if plan is None:
            found = self._walk_backward(seed, output, trainable)
        else:
            found = plan.backward(seed, self._accumulate_grad)
        return {
            leaf.name: found[slot] if slot in found else np.zeros(*spec)
            for (slot, leaf), spec in zip(self.schedule.inputs.items(), specs)
            if slot in trainable
        }

    def _walk_backward(self, seed: Any, output: Spec, trainable: frozenset[int]) -> dict[int, Any]:
        """Adds into `.grad`, and returns the inputs' gradients by slot."""
        engine, parameters, wanted = self.engine, self.schedule.parameters, sorted(trainable)
        with engine.one_pass():
            tensors = self._walker.backward(
                engine.memory.upload(seed, output.dtype, "seed"), wanted
            )
            self._saved.release()
            engine.synchronize()
        grads = {slot: t for slot, t in zip(wanted, tensors) if t is not None}
        found = {s: engine.memory.download(t) for s, t in grads.items() if s not in parameters}
        reached = {parameters[slot]: t for slot, t in grads.items() if slot in parameters}
        self._accumulate_grad.add_tensors(tuple(reached), list(reached.values()))
        return found

    def _updated_since(self, versions: list[int]) -> GraphError:
        pairs = zip(self.schedule.parameters.values(), versions)
        name = next(p.name for p, then in pairs if p.version.cell.value != then)
        return GraphError(
            f"parameter {name!r} was updated between forward and backward: run forward again"
        )


_requires_grad, _needs_inputs = attrgetter("requires_grad"), attrgetter("needs_inputs")
