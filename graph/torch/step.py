"""`compile_step`: a PyTorch function, its backward and its optimizer, as one replay."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import call
from threading import Lock
from typing import Any

import torch

from arena import Arena
from graph.compile.group import StepGroup
from graph.compile.plan import Plan
from graph.compile.profile import Profile
from graph.engines.errors import GraphError
from graph.engines.native import NativeEngine
from graph.torch.arguments import arrays_of, check_modes, describe, leaves_of_call
from graph.torch.guards import Guarded
from graph.torch.optimizers import Binding, as_optimizers, layout_of, parameters_of
from graph.torch.optimizers_foreign import Call, Closure, HandOver, kept_call, loss_in
from graph.torch.process_group import TorchRanks
from graph.torch.specialisations import Specialisations
from graph.torch.specialised import Arrays, Specialised
from graph.torch.step_options import StepOptions
from graph.torch.training import check_grad_hooks, check_history, check_loss, check_overlaps
from graph.torch.undo import Undo

_UNKNOWN: tuple[Any, Any] = None, None


def compile_step(
    fn: Callable[..., Any],
    optimizer: Any = None,
    *,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    memory_budget: int | str | None = None,
    comm: Any = None,
    on_nonfinite: str | None = None,
    fallback: str = "warn",
) -> CompiledStep:
    """A callable that does `zero_grad`, `fn`, `backward`, clipping and the optimizer's `step`.

    `fn` is a module, or any function that uses modules. Its first tensor is the loss. With no
    optimizer the step is forward only. Parameters, buffers and the optimizer's state stay PyTorch's
    own tensors, and are updated in place.

    Tensors and floats among the arguments are inputs. Other Python state is read when `fn` is
    traced: call `retrace` after changing it. An op that has no kernel here runs in PyTorch, with a
    warning, unless `fallback` is "error". The other options are those of `Graph.compile`.
    """
    if not callable(fn) or isinstance(fn, type):
        raise GraphError(f"compile_step takes a module or a function, not {fn!r}")
    optimizers = as_optimizers(optimizer)
    options = StepOptions(max_grad_norm, accumulate, memory_budget, comm, on_nonfinite, fallback)
    options.check(trains=bool(optimizers))
    return CompiledStep(fn, optimizers, options)


class CompiledStep:
    """Made by `compile_step`. Call it as its function is called."""

    def __init__(self, fn: Callable[..., Any], optimizers: list[Any], options: StepOptions) -> None:
        self._ranks = None if options.comm is None else TorchRanks(options.comm, optimizers)
        self._run = self._ranks.run if self._ranks else call
        """Runs a function that other ranks, if there are any, run too."""
        self._optimizers, self._options = optimizers, options
        self._engine = NativeEngine(Arena())
        self._known = Specialisations(fn, bool(optimizers), options.fallback, self._engine)
        self._memory, self._recent = self._known.memory, self._known.recent
        self._binding: Binding | None = None
        self._group = StepGroup(self._engine, memory_budget=options.memory_budget)
        self._guarded: Guarded | None = None
        """The trace for which the parameters and the optimizer were last looked at."""
        self._latest: Specialised | None = None
        self._kept: deque[Call] | None = None
        """The latest calls, if the optimizer takes a closure that makes them again."""
        self._calls = 0
        self._lock, self._undo = Lock(), Undo()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._lock.locked():
            raise _already_running()
        with self._lock:
            try:
                if self._ranks is None:
                    result = self._evaluate(args, kwargs)
                else:
                    result = self._run(self._evaluate, args, kwargs)
                if self._kept is not None:
                    self._kept.append(kept_call(args, kwargs, result))
                    if self._group.updated:
                        self._finish(self._group.accumulate)
                elif self._group.updated:
                    self._binding.ours.finish()  # type: ignore[union-attr]
                return result
            finally:
                if self._undo.is_open:
                    self._undo.settle(self._group)

    def __reduce__(self) -> Any:
        raise GraphError(
            "a compiled step cannot be copied or pickled: save the model and the optimizer, and "
            "call compile_step again"
        )

    @property
    def traces(self) -> int:
        """How many times the function has been traced."""
        return self._known.count

    @property
    def plan(self) -> Plan:
        """The plan of the latest call."""
        if self._latest is None:
            raise GraphError("there is no plan yet: a step plans when it is first called")
        return self._latest.step.plan

    @property
    def accumulated(self) -> int:
        """How many calls' gradients are waiting for the next update."""
        return self._group.accumulated

    @property
    def skipped(self) -> int:
        """How many updates were not made, because their gradients were not finite."""
        return self._group.skipped

    @property
    def grad_norm(self) -> float | None:
        """The norm of the latest update's gradients before clipping. It is None until then, and for
        a step that neither clips nor has `on_nonfinite`."""
        return self._group.grad_norm

    def provenance(self) -> dict[str, Any]:
        """The `engine`, `device`, `isa` and `threads` of its last call, or else of its next."""
        return dict((self._latest.step if self._latest else self._engine).provenance())

    def retrace(self) -> None:
        """Has the next call trace the function again, and so read Python's state anew."""
        with self._alone():
            self._known.clear()

    def flush(self) -> None:
        """Updates with the mean gradient of the calls that are waiting, if there are any."""
        with self._alone():
            if (calls := self._group.accumulated) and self._run(self._flush):
                self._finish(calls)

    def drop_accumulated(self) -> None:
        with self._alone():
            self._group.drop_accumulated()

    def profile(self, /, *args: Any, repeat: int = 10, **kwargs: Any) -> Profile:
        """Times each kernel on these inputs. Parameters and all other state stay as they were."""
        with self._alone():
            graph, inputs, _ = self._prepare(args, kwargs)
            if self._binding is not None:
                self._binding.refresh()  # for its options, since `prepare` would clear `.grad`
            self._latest = graph
            return graph.step.profile(*inputs, repeat=repeat)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Surrounds a method as `__call__` surrounds itself, which cannot spare the time."""
        if self._lock.locked():
            raise _already_running()
        with self._lock:
            try:
                yield
            finally:
                if self._undo.is_open:
                    self._undo.settle(self._group)

    def _flush(self) -> bool:
        assert self._binding is not None
        self._follow_memory()
        if self._binding.changed():
            self._binding.refresh(provisionally=True)
        self._binding.prepare()
        self._group.flush()
        return self._group.updated

    def _finish(self, calls: int) -> None:
        """Follows an update from so many calls."""
        ours: Any = self._binding.ours  # type: ignore[union-attr]
        if self._kept is None:
            return ours.finish()
        kept = [*self._kept][-calls:]

        def evaluate() -> list[torch.Tensor]:
            losses = [loss_in(self._run(self._evaluate, it.args, it.kwargs)) for it in kept]
            if self._run(self._flush) if self._group.accumulated else self._group.updated:
                ours.set_grads()
            return losses

        self._kept.clear()
        closure, ranks = Closure(ours.params, [it.loss for it in kept], evaluate), self._ranks
        ours.finish((lambda: ranks.mean(closure())) if ranks else closure)

    def _evaluate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A whole call, but for what PyTorch's optimizer is to be told or to do afterwards."""
        key, inputs = describe(args, kwargs) or _UNKNOWN
        graph, binding, leaves = self._recent.get(key), self._binding, None
        self._calls += 1
        # Nearly every call is like the one before it, and then it is enough to see that it is.
        if (
            graph is None
            or graph.guarded is not self._guarded
            or graph.guarded.broken()
            or self._memory.moved()
            or (binding is not None and binding.changed())
            or not (graph.is_plain or (inputs := graph.inputs(inputs)) is not None)
        ):
            graph, inputs, leaves = self._prepare(args, kwargs)
            binding = self._binding
        if self._ranks is not None and self._ranks.begin(graph.guarded):
            return self._evaluate(args, kwargs)
        self._latest, graph.last_used = graph, self._calls
        if binding is not None:
            binding.prepare()
        if graph.draws:
            self._known.key.random_()
        return graph.run(inputs, leaves, self._undo)

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Specialised, Arrays, list[Any]]:
        """The graph for a call, its inputs, and the leaves of the arguments."""
        check_modes(bool(self._optimizers))
        optimized = set(map(id, parameters_of(self._optimizers)))
        leaves, nesting = leaves_of_call(args, kwargs, optimized)
        if optimized:
            check_history(filter(torch.is_tensor, leaves), optimized)
        self._follow_memory()
        guarded = self._known.trace_for(nesting, leaves, self._calls)
        if guarded is not self._guarded or (self._binding and self._binding.changed()):
            self._switch_to(guarded, optimized)
        graph = self._known.graph_for(guarded, leaves, self._calls)
        if graph.group is not self._group:
            graph.join(self._group)
        inputs = graph.inputs(arrays_of(leaves))
        assert inputs is not None, "the trace and the graph were chosen for these arguments"
        key, arrays = describe(args, kwargs) or _UNKNOWN
        if key is not None and len(arrays) == len(leaves) and not graph.needs_leaves:
            self._recent[key] = graph
        return graph, inputs, leaves

    def _follow_memory(self) -> None:
        if self._memory.moved():
            self._guarded = None
            if moved := self._memory.follow():
                self._known.note_rebuild(f"{moved[0].name!r} was given other memory", self._calls)

    def _switch_to(self, guarded: Guarded, optimized: set[int]) -> None:
        """Brings the parameters and the optimizer up to date."""
        self._guarded = None
        if guarded.checked_at != self._memory.version or (
            self._binding and self._binding.changed()
        ):
            check_overlaps(guarded, optimized)
            if self._optimizers:
                check_loss(guarded, optimized)
                check_grad_hooks(guarded, optimized, self._options.accumulate)
                self._bind_optimizer()
            used = [p for it in self._known.traces for p in it.parameters]
            self._memory.keep_only(used + (self._binding.parameters if self._binding else []))
            guarded.checked_at = self._memory.version
        self._memory.copy_requires_grad()
        if self._binding is not None:
            self._binding.ours.trainable_changed()
        self._guarded = guarded

    def _bind_optimizer(self) -> None:
        layout = layout_of(self._optimizers, self._memory)
        if self._binding is not None and self._binding.fits(layout):
            return self._binding.refresh()
        if self._group.accumulated:
            raise GraphError(
                "the optimizer's parameters, or its hooks, changed while gradients were being "
                "accumulated: call step.flush() before such a change"
            )
        options = self._options
        binding = Binding(self._optimizers, layout, options.max_grad_norm)
        group = StepGroup(
            self._engine,
            binding.ours,
            accumulate=options.accumulate,
            memory_budget=options.memory_budget,
            on_nonfinite=options.on_nonfinite,
            replicas=self._ranks,
        )
        group.skipped = self._group.skipped
        self._binding, self._group, self._latest = binding, group, None
        takes_closure = isinstance(binding.ours, HandOver) and binding.ours.needs_closure
        self._kept = deque(maxlen=group.accumulate) if takes_closure else None
        self._recent.clear()
        for graph in self._known.graphs.values():
            graph.leave()


def _already_running() -> GraphError:
    return GraphError(
        "this step is already running: it has one caller at a time, so give each thread its own"
    )
