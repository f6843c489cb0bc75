"""Graph: what a builder builds, and users run, select from and compile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import numpy as np

from arena import Arena
from graph.compile.step import Step
from graph.compile.step.group import StepGroup
from graph.compile.update.optimizers import Updater
from graph.core.access import access_of
from graph.core.collector import collecting_rarely
from graph.core.copies import AfterValues
from graph.core.fixed import fixed
from graph.core.leaves import as_value
from graph.core.node import Node
from graph.core.parameter import Parameter
from graph.core.parameter_keys import Keys
from graph.core.saver import Saver
from graph.core.schedule import Schedule
from graph.core.state import State
from graph.core.transaction import Access, transaction
from graph.core.updates import as_updates
from graph.distributed.ranks import Ranks
from graph.distributed.startup import start_graph
from graph.engines.base import Engine
from graph.engines.errors import GraphError
from graph.report import GraphReport, report_saves
from graph.uncompiled import UncompiledGraph


def _access(graph: Graph) -> Access:
    return access_of(graph.schedule, graph.rng, graph.training)


@fixed("engine outputs rng", "build another graph, or select one from this")
class Graph(UncompiledGraph):
    """Made by `Builder.build`. It takes any shapes that its ops accept.

    The arena may be reset between a forward and its backward, but a reset inside either raises. A
    call that fails leaves nothing pinned and changes no state, so the next call works.

    A graph or a step has one caller at a time, and raises GraphError at a second, so give each
    thread its own. Calls of different graphs run side by side, unless one changes a parameter, a
    random counter or a custom node that the other uses. Then they take turns.

    A Ctrl-C that comes before a call starts to change state raises, and nothing has changed. A
    later one is held until the call has returned, so `loss = step(x); done += 1` counts exactly.
    Only SIGINT is held, and so the handler of another signal may raise from a call that has changed
    state. A Ctrl-C between the two passes leaves the saves pinned, as any forward does.

    `copy.deepcopy` and `pickle` give a graph with an empty arena of its own, which plans again.
    Gradients and accumulated calls go with the optimizer, and a step with `comm` cannot be copied.
    """

    @collecting_rarely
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
        self.outputs = tuple(as_value(output) for output in outputs)
        super().__init__(Schedule(self.outputs, updates), engine, rng, declared, check)
        self.keys = Keys(self.schedule)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has parameters, a random counter and an arena of its own, and no pending pass."""
        updates = self.schedule.next_values
        outputs = AfterValues(self.outputs, [*self.outputs, *updates, *updates.values()])
        arguments = outputs, self.engine, self.rng, self.feeds.declared, self._check, updates
        return Graph, arguments, {"_training": self._training, "keys": self.keys}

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
        selected.keys.inherit(self.keys, self.schedule)
        return selected

    @transaction(_access)
    def forward(self, /, *args: Any, parallel: bool = False, **inputs: Any) -> Any:
        """Runs on inputs given by name or in order. Returns an array, or a tuple for several
        outputs. With `parallel`, nodes whose inputs are ready run at once.

        The order is that of the calls of `Builder.input`. Inputs that the outputs do not need may
        be left out. Even in evaluation it saves for backward, and those saves last until backward,
        the next forward or `release_saved`. A step that is compiled forward only saves nothing.

        After a Ctrl-C with `parallel`, a custom node that is still running is left to finish alone,
        and the next call that needs that node waits for it.
        """
        return self._guard.run(self._forward, args, inputs, parallel)

    @transaction(_access)
    def backward(self, grad: Any = None) -> dict[str, np.ndarray]:
        """Adds into each `Parameter.grad`, and returns the gradients of the inputs that asked for
        one. `grad` seeds the first output, and may be left out if that is a scalar.

        It uses the modes and dropout masks of its forward, and raises if a parameter has been
        assigned or updated since. A write through the array, as in `p.data[0] = 1`, is noticed only
        under `check=True`, and otherwise gives the gradient of the new values.
        """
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
        weight: Any = None,
    ) -> Step:
        """A callable with the same bits as the uncompiled calls, replayed from C.

        It runs forward only; with `backward`, it also adds into `.grad`; with an optimizer it is a
        whole training step, which updates with the mean gradient on every `accumulate`-th call.
        Backward starts from the first output, which must have one element, and gives no gradients
        for inputs. A list of optimizers may share out the parameters, and each clips only its own.

        `weight` is a scalar value, such as a count of tokens, by which the mean over calls and
        ranks is taken. A call of weight zero adds nothing, even if its loss is NaN, and a negative
        weight raises. `requires_grad` may not change while calls wait for an update.

        `on_nonfinite` is "raise", "skip" or "ignore". The first two leave all state as it was after
        the update before. By default a step that clips skips with a warning, and others ignore.

        With `memory_budget`, in bytes or as text such as "64MiB", it recomputes values until
        `step.plan.peak_bytes` fits. If that is not enough, launches take fewer threads, large
        logits take smaller tiles, and scans recompute their saves. No bit of a result changes.

        With `comm`, an mpi4py communicator or a torch.distributed process group, every rank
        compiles and calls it, and updates use their mean gradient. A call returns that rank's own
        outputs. Running statistics and `updates` follow rank 0. The step's messages never match
        your own, so a custom node may use `comm` too.

        A step makes a plan for each set of input shapes and dtypes, modes, trainable parameters and
        thread count. With `accumulate`, the first, middle and last calls have a plan each. The
        workspace counts against the arena's capacity, and is freed with the step.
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
                weight=weight,
                replicas=ranks,
            )
            step = Step(self, group)
            if ranks and group.optimizer:
                naming = self.keys.naming(self.schedule, group.optimizer.params)
                start_graph(ranks, group, naming, self.rng)
        group.claim()  # last, so that a step which is refused takes no waiting calls with it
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
