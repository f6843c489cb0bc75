"""Graph: forward and backward, node by node."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from arena import Arena
from graph.check.walker import CheckedWalker
from graph.compile.recorder import Updater
from graph.compile.shared_step import SharedStep
from graph.compile.step import Step
from graph.core.custom import CustomOp
from graph.core.feeds import Feeds
from graph.core.guard import Guard
from graph.core.leaves import as_value
from graph.core.node import Node
from graph.core.parameter import Parameter, deposit
from graph.core.saver import Ledger, Saver
from graph.core.schedule import Schedule
from graph.core.state import State
from graph.core.walker import Walker, check_differentiable
from graph.engines import settings
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.engines.tensor import Spec, Tensor
from graph.report import GraphReport, report_saves


class _Pending(NamedTuple):
    """What backward must know of the forward before it."""

    output: Spec
    inputs: dict[int, Spec]
    trainable: frozenset[int]
    versions: list[int]


class Graph:
    """Made by `Builder.build`. It takes any shapes that its ops accept."""

    def __init__(
        self,
        outputs: Sequence[Any],
        engine: Engine,
        rng: State,
        declared: Sequence[str],
        check: bool = False,
    ) -> None:
        if len(outputs) == 1 and isinstance(outputs[0], tuple | list):
            outputs = outputs[0]
        if not outputs or any(output is None for output in outputs):
            raise GraphError("a graph needs at least one output, and none of them may be None")
        self.engine, self.rng = engine, rng
        self.outputs = tuple(as_value(output) for output in outputs)
        self.schedule = Schedule(self.outputs)
        self.feeds = Feeds(self.schedule, declared)
        self._ledger = Ledger(engine.arena)
        self._guard = Guard(self._ledger)
        self._check = check
        self._walker = (CheckedWalker if check else Walker)(
            self.schedule, engine, self._ledger, rng
        )
        self._training = True
        self._pending: _Pending | None = None
        self._savers: dict[int, tuple[Node, Saver]] = {}
        for ctx in self._walker.contexts:
            if isinstance(ctx.op, CustomOp):
                ctx.op.node.set_saver(ctx.saver)
                self._savers[id(ctx.op.node)] = ctx.op.node, ctx.saver
        for parameter in self.schedule.parameters.values():
            parameter.state.on(engine)
        # Nodes hold their savers, and may outlive the graph.
        weakref.finalize(self, self._ledger.release).atexit = False

    @property
    def arena(self) -> Arena:
        return self.engine.arena

    @property
    def training(self) -> bool:
        """False switches dropout and batch norm to evaluation, in compiled steps too."""
        return self._training

    @training.setter
    def training(self, flag: bool) -> None:
        self._training = bool(flag)
        settings.changed()

    def parameters(self) -> list[Parameter]:
        """Each trainable parameter once, in the order that they were created."""
        return [p for p in self.schedule.parameters.values() if p.requires_grad]

    def select(self, *values: Any) -> Graph:
        """A graph of other outputs that needs only their inputs. It shares this one's arena,
        parameters and random state, and starts in its mode."""
        selected = Graph(values, self.engine, self.rng, self.feeds.declared, self._check)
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
        optimizer: Updater | None = None,
        *,
        backward: bool = False,
        accumulate: int = 1,
        memory_budget: int | str | None = None,
        comm: Any = None,
    ) -> Step:
        """A callable with the same bits as the uncompiled calls, replayed from C.

        It runs forward only; with `backward`, it also adds into `.grad`; with an optimizer it is a
        whole training step, which updates with the mean gradient on every `accumulate`-th call.
        With `memory_budget` it recomputes values until `step.plan.peak_bytes` fits. With `comm`, an
        mpi4py communicator, every rank compiles and calls it, and updates use their mean gradient.
        """
        if comm is not None:
            return SharedStep(self, optimizer, accumulate, memory_budget, comm)
        return Step(self, optimizer, backward, accumulate, memory_budget)

    def report(self) -> GraphReport:
        """The bytes that each node has saved, counting shared blocks once. Ask after forward."""
        return report_saves(self._ledger)

    def save_for_backward(self, node: Node, *arrays: Any) -> None:
        """Saves on behalf of a node that the caller drives itself."""
        if not isinstance(node, Node):
            raise GraphError(f"save_for_backward takes a Node and then arrays, not {node!r}")
        if id(node) not in self._savers:
            self._savers[id(node)] = node, Saver(self._ledger, node.name)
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
        self._ledger.release()

    def _versions(self) -> list[int]:
        return [p.version.cell.value for p in self.schedule.parameters.values()]

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], parallel: bool) -> Any:
        self._release()
        engine = self.engine
        inputs = [
            engine.memory.upload(array, dtype, name)
            for name, (array, dtype) in zip(self.feeds.names, self.feeds.bind(engine, args, kwargs))
        ]
        specs = {slot: tensor.spec for slot, tensor in zip(self.schedule.inputs, inputs)}
        trainable, versions = self.schedule.trainable(), self._versions()
        with engine.one_pass():
            outputs, updates = self._walker.forward(inputs, trainable, self._training, parallel)
            engine.synchronize()
        engine.announce()
        results = tuple([engine.memory.download(output) for output in outputs])
        if updates:
            engine.commit(updates)
        self._pending = _Pending(outputs[0].spec, specs, trainable, versions)
        return results if len(results) > 1 else results[0]

    def _backward(self, grad: Any) -> dict[str, np.ndarray]:
        pending, self._pending = self._pending, None
        if pending is None:
            raise GraphError("backward needs a forward before it, and each forward serves only one")
        parameters, inputs = self.schedule.parameters, self.schedule.inputs
        for parameter, then, now in zip(parameters.values(), pending.versions, self._versions()):
            if then != now:
                raise GraphError(
                    f"parameter {parameter.name!r} was updated between forward and backward: "
                    "run forward again"
                )
        wanted = sorted(pending.trainable)
        with self.engine.one_pass():
            gradients = self._walker.backward(self._seed(grad, pending.output), wanted)
            self._ledger.release()
            self.engine.synchronize()
        grads = dict(zip(wanted, gradients))
        results = {}
        for slot, leaf in inputs.items():
            if slot in grads:
                found = grads[slot]
                results[leaf.name] = (
                    self.engine.memory.download(found) if found else np.zeros(*pending.inputs[slot])
                )
        reached = {parameters[slot]: g for slot, g in grads.items() if g and slot in parameters}
        deposit(self.engine, list(reached), list(reached.values()))
        return results

    def _seed(self, grad: Any, output: Spec) -> Tensor:
        if grad is None:
            return self._walker.unit_seed(output)
        check_differentiable(output)
        array = self.engine.memory.as_array(grad, "the gradient given to backward")
        if array.shape != output.shape and not array.size == 1 == np.prod(output.shape):
            raise GraphError(
                f"the gradient given to backward has shape {array.shape}, "
                f"but the first output has {output.shape}"
            )
        return self.engine.memory.upload(array.reshape(output.shape), output.dtype, "seed")
