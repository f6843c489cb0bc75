"""Finds the trace, the graph and the optimizer for a call of a compiled step, and runs it."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from operator import call
from typing import Any

import numpy as np
import torch

from graph.compile.step.group import StepGroup
from graph.core.parameter import Buffer
from graph.core.transaction import wait_again
from graph.engines.errors import GraphError
from graph.torch.step.arguments import arrays_of, check_modes, describe, leaves_of_call
from graph.torch.step.cache import TraceCache
from graph.torch.step.guards import Guarded
from graph.torch.step.optimizers.binding import Binding, layout_of, parameters_of
from graph.torch.step.optimizers.closure import KeptCall
from graph.torch.step.optimizers.hand_over import HandOver
from graph.torch.step.options import StepOptions
from graph.torch.step.parameters import Memory
from graph.torch.step.ranks import TorchRanks
from graph.torch.step.specialised import Arrays, Specialised
from graph.torch.step.state_dict import resume
from graph.torch.step.training_checks import (
    check_grad_hooks,
    check_history,
    check_loss,
    check_overlaps,
)
from graph.torch.step.undo import Undo
from graph.torch.tensors.devices import engine_for
from graph.torch.tensors.dtypes import CPU
from graph.torch.tensors.generator import generator_state, undo_draws

_UNKNOWN: tuple[Any, Any] = None, None


class Evaluator:
    """The part of `CompiledStep` that has no public methods."""

    def __init__(self, fn: Callable[..., Any], optimizers: list[Any], options: StepOptions) -> None:
        self._ranks = None if options.comm is None else TorchRanks(options.comm, optimizers)
        self._run = self._ranks.run if self._ranks else call
        """Runs a function that other ranks, if there are any, run too."""
        self._optimizers, self._options = optimizers, options
        self._weight = None if options.weight is None else Buffer(np.zeros(()), "weight")
        self._loaded: dict[str, Any] | None = None
        """What `load_state_dict` was given, until there is a group to take it."""
        self._memory = Memory(CPU, engine_for(CPU))
        # A strong reference would make a cycle, and keep the workspace until the collector runs.
        this = weakref.proxy(self)
        self._cache = TraceCache(
            fn, bool(optimizers), options.fallback, lambda device: this._memory_on(device)
        )
        self._recent = self._cache.recent
        self._binding: Binding | None = None
        self._group = StepGroup(self._memory.engine, memory_budget=options.memory_budget)
        self._guarded: Guarded | None = None
        """The trace for which the parameters and the optimizer were last looked at."""
        self._latest: Specialised | None = None
        self._kept: deque[KeptCall] | None = None
        """The latest calls, if the optimizer takes a closure that makes them again."""
        self._calls = 0
        self._undo = Undo()

    def _evaluate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one call, up to the point where PyTorch's optimizer must be told of it."""
        key, inputs = describe(args, kwargs) or _UNKNOWN
        graph, binding, leaves = self._recent.get(key), self._binding, None
        self._calls += 1
        # The fast path: nearly every call is like an earlier one, and needs only these checks.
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
            self._drop_plans()  # one that `profile` made does not have the buckets of rank 0
            return self._evaluate(args, kwargs)
        self._latest, graph.last_used = graph, self._calls
        if binding is not None:
            binding.prepare()
        if self._weight is not None:
            self._weight.state.write(self._options.weight_of(args, kwargs))
        if not graph.draws:
            return graph.run(inputs, leaves, self._undo)
        before = generator_state()
        try:
            self._draw_key()
            return graph.run(inputs, leaves, self._undo)
        except BaseException:
            undo_draws(before, len(self._cache.key) * (self._ranks.size if self._ranks else 1))
            raise

    def _draw_key(self) -> None:
        """Seeds the call's random ops. Rank r takes the r-th of as many draws from PyTorch's
        generator as there are ranks, as call r of a single process would. The counter also has the
        call's place in its update, so two ranks differ even if their generators give one key."""
        key, ranks = self._cache.key, self._ranks
        rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
        for turn in range(size):
            (key if turn == rank else torch.empty_like(key)).random_()
        if earlier := self._group.accumulated * size:  # the graph adds the rank
            key.numpy()[1:] += earlier
        if self._cache.rng.moves:
            self._cache.rng.write(key.numpy())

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
        traces, guarded = self._cache.count, self._cache.trace_for(nesting, leaves, self._calls)
        if self._cache.count != traces:
            wait_again(self)
        if guarded is not self._guarded or (self._binding and self._binding.changed()):
            self._switch_to(guarded, optimized)
        graph = self._cache.graph_for(guarded, leaves, self._calls)
        if graph.group is not self._group:
            graph.join(self._group)
        self._resume()
        inputs = graph.inputs(arrays_of(leaves))
        assert inputs is not None, "the trace and the graph were chosen for these arguments"
        key, arrays = describe(args, kwargs) or _UNKNOWN
        if key is not None and len(arrays) == len(leaves) and not graph.needs_leaves:
            self._recent[key] = graph
        return graph, inputs, leaves

    def _memory_on(self, device: torch.device) -> Memory:
        """The parameters for this device. A move to another drops every trace and plan."""
        if device == self._memory.device:
            return self._memory
        if self._group.accumulated:
            raise GraphError(
                f"the step has moved from {self._memory.device} to {device} while gradients were "
                "being accumulated: call step.flush() before the move, or step.drop_accumulated()"
            )
        memory, skipped = Memory(device, engine_for(device)), self._group.skipped
        self._drop_plans()
        self._cache.clear()
        self._memory, self._binding, self._guarded, self._kept = memory, None, None, None
        self._group = StepGroup(memory.engine, memory_budget=self._options.memory_budget)
        self._group.skipped = skipped
        return memory

    def _resume(self) -> None:
        if self._loaded:
            resume(self._group, self._loaded, self._optimizers)
            self._loaded = None

    def _follow_memory(self) -> None:
        if self._memory.moved():
            self._guarded = None
            if moved := self._memory.follow():
                self._cache.note_rebuild(f"{moved[0].name!r} was given other memory", self._calls)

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
            used = [p for it in self._cache.traces for p in it.parameters]
            self._memory.keep_only(used + (self._binding.parameters if self._binding else []))
            guarded.checked_at = self._memory.version
        self._memory.copy_requires_grad()
        if self._binding is not None:
            self._binding.ours.trainable_changed()
        self._guarded = guarded

    def _bind_optimizer(self) -> None:
        layout = layout_of(self._optimizers, self._memory)
        if self._ranks is not None:
            self._ranks.edited = True  # its state may have been loaded
        if self._binding is not None and self._binding.fits(layout):
            return self._binding.refresh()
        if self._group.accumulated:
            raise GraphError(
                "the optimizer's parameters, or its hooks, changed while gradients were being "
                "accumulated: call step.flush() before such a change"
            )
        options = self._options
        binding = Binding(self._optimizers, layout, options.max_grad_norm)
        takes_closure = isinstance(binding.ours, HandOver) and binding.ours.needs_closure
        if takes_closure and (self._weight is not None or (self._loaded and self._loaded["calls"])):
            raise GraphError(
                "an optimizer that takes a closure makes its calls again, so they cannot have a "
                "weight, or come from load_state_dict"
            )
        group = StepGroup(
            self._memory.engine,
            binding.ours,
            accumulate=options.accumulate,
            memory_budget=options.memory_budget,
            on_nonfinite=options.on_nonfinite,
            weight=self._weight,
            replicas=self._ranks,
        )
        group.skipped = self._group.skipped
        self._binding, self._group = binding, group
        self._kept = deque(maxlen=group.accumulate) if takes_closure else None
        self._drop_plans()

    def _drop_plans(self) -> None:
        self._latest = None
        self._recent.clear()
        for graph in self._cache.graphs.values():
            graph.leave()
