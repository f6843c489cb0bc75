"""A trace at one set of sizes: its graph, and the way of a call's tensors into it and out of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch

from graph import ops
from graph.compile.step import Step
from graph.compile.step.group import StepGroup
from graph.core.collector import collecting_rarely
from graph.core.leaves import Input
from graph.core.state import State
from graph.core.transaction import begin_commit
from graph.core.value import Value
from graph.engines.base import Engine
from graph.engines.errors import BadIndexError
from graph.executor import Graph
from graph.torch.errors import Refused
from graph.torch.ir.program import Program
from graph.torch.lower.lowering import Lowering
from graph.torch.step.arguments import as_input
from graph.torch.step.effects import assigning, copying_out
from graph.torch.step.guards import Guarded
from graph.torch.step.undo import Undo
from graph.torch.tensors.arrays import array_of, overwrite, result_tensor, values_of
from graph.torch.tensors.devices import in_order
from graph.torch.tensors.dtypes import CPU, NARROW_INTEGERS, held_as
from graph.torch.tensors.overlaps import overlapping
from graph.torch.trace.leaves import numbers_of

Arrays = list[Any]
_LARGE_BYTES = 4 << 20  # a smaller output is not worth a call out of the replay
_increment_version = torch._C._increment_version


class Specialised:
    """Its `inputs` take an array for each leaf of a call's arguments, for floats too."""

    @collecting_rarely
    def __init__(
        self, guarded: Guarded, leaves: Sequence[Any], fallback: str, engine: Engine, rng: State
    ) -> None:
        self.guarded, self._trace = guarded, (trace := guarded.trace)
        self._numbers = numbers_of(leaves)
        self._tensors_at = [at for at, it in enumerate(leaves) if isinstance(it, torch.Tensor)]
        self._floats_at = [
            (at, len(numbers_of(leaves[:at])))
            for at, it in enumerate(leaves)
            if not isinstance(it, torch.Tensor)
        ]
        tensors = [leaves[at] for at in self._tensors_at]
        self._wanted = {
            f"input {at}": at for at, t in enumerate(tensors) if guarded.trains and t.requires_grad
        }
        """By name, the positions of the inputs whose gradients go back to autograd."""
        self._copied_back: dict[int, int] = {}
        """By the position of an input that the function writes, that of the output that it gets."""
        self._written: list[torch.Tensor] = []
        """The captured tensors that the graph itself writes."""
        self._narrow: dict[int, torch.dtype] = {}
        self._large: dict[int, Any] = {}
        """By position, the outputs that the running call has copied out early."""
        self._on_gpu, self._device = trace.device != CPU, engine.memory.device
        self._is_simple = not trace.on_cpu
        program, lowering = trace.specialise(self._numbers), Lowering(fallback)
        self._graph = self._build(program, lowering, engine, rng)
        self.fallbacks, self._checks = lowering.fallbacks, lowering.checks
        first = len(program.inputs) - len(trace.floats(self._numbers))
        self.fixed = {at - first: repr(number) for at, number in lowering.fixed.items()}
        """By position among the trace's floats, those that are a part of the graph."""
        self.draws = bool(self._graph.schedule.streams or self._graph.schedule.draws)
        self.needs_leaves = bool(self._wanted) or any(at < len(tensors) for at in self._copied_back)
        self.needs_leaves |= self._on_gpu and bool(self._copied_back)  # an input may be a copy
        self._several = len(self._graph.outputs) > 1 or bool(self._wanted)
        self._is_simple &= not (self._wanted or self._copied_back or self._narrow or trace.slots)
        """Whether the graph's outputs are all that a call has to deal with, as they are."""
        self.is_plain = not (self._floats_at or guarded.fed or trace.slots or self._on_gpu)
        """Whether the graph's inputs are just the call's tensors."""
        self._pack: Callable[[Any], Any] | None = None
        has_bfloat16 = any(it.dtype == torch.bfloat16 for it in program.outputs)
        # `from_numpy` is quicker.
        self._to_tensor = result_tensor if has_bfloat16 or self._on_gpu else torch.from_numpy
        self.step: Step
        self.group: StepGroup | None = None
        self.last_used = 0

    def _build(self, program: Program, lowering: Lowering, engine: Engine, rng: State) -> Graph:
        guarded, trace = self.guarded, self._trace
        captured = dict(enumerate(guarded.borrowed, guarded.arguments))
        borrowed = {at: p for at, p in captured.items() if p is not None}
        inputs = {
            at: Input(f"input {at}", held_as(var.dtype), at in self._wanted.values())
            for at, var in enumerate(program.inputs)
            if at not in borrowed
        }
        leaves = {**inputs, **{at: p.value() for at, p in borrowed.items()}}
        values = lowering.lower(
            program, [leaves[at] for at in sorted(leaves)], trace.floats(self._numbers)
        )
        self._count = count = len(values) - len(trace.written)
        outputs: list[Value] = values[:count] or [ops.zeros(())]
        for at, var in enumerate(program.outputs[:count]):
            if var.dtype in NARROW_INTEGERS:
                self._narrow[at] = var.dtype
            if guarded.trains and var.size * held_as(var.dtype).itemsize >= _LARGE_BYTES:
                outputs[0] = copying_out(outputs[0], outputs[at], self._large, at)
                outputs[at] = ops.zeros(())
                self._is_simple = False
        updates = {}
        for at, value in zip(trace.written, values[count:]):
            if (p := borrowed.get(at)) is None:
                self._copied_back[[*inputs].index(at)] = len(outputs)
                outputs.append(value)
                continue
            self._written.append(p.tensor)
            p.is_assigned = True
            if p.tensor.requires_grad:
                outputs[0] = assigning(outputs[0], p, p.as_stored(value))
            else:
                updates[p] = p.as_stored(value)
        return Graph(outputs, engine, rng, [it.name for it in inputs.values()], updates=updates)

    def join(self, group: StepGroup) -> None:
        self.step, self.group = Step(self._graph, group, input_gradients=True), group
        # Calling a method is quicker than calling its object.
        self._replay = in_order(self._device, self.step.__call__)

    def leave(self) -> None:
        """Lets go of its group, and so of that one's workspace."""
        if self.group is not None:
            self.group = None
            del self.step, self._replay

    def inputs(self, arrays: Arrays) -> Arrays | None:
        """The graph's inputs. None if it does not hold for these floats, or for what the modules'
        attributes hold now."""
        trace = self._trace
        inputs = [arrays[at] for at in self._tensors_at] + self.guarded.fed
        if trace.slots:
            if (carried := trace.carried()) is None:
                return None
            inputs += map(as_input, carried)
        if self._floats_at:
            numbers = self._numbers
            for at, position in self._floats_at:
                numbers[position] = arrays[at].item()
            if not trace.guard(numbers):
                return None
            floats = trace.floats(numbers)
            if self.fixed and any(repr(floats[at]) != it for at, it in self.fixed.items()):
                return None
            inputs += map(np.array, floats)
        if self._on_gpu:
            return [it if type(it) is np.ndarray else values_of(it) for it in inputs]
        return inputs

    def run(self, inputs: Arrays, leaves: Sequence[Any] | None, undo: Undo) -> Any:
        """The function's result. The `leaves` may be None, unless it `needs_leaves`."""
        if not self._is_simple:
            return self._run_in_full(inputs, leaves, undo)
        try:
            results = self._replay(*inputs)
        except BadIndexError as error:
            raise self._checks.explain(error) from None
        if self._written:
            _increment_version(self._written)
        if self._pack is not None:
            return self._pack(map(self._to_tensor, results) if self._several else results)
        tensors = [*map(result_tensor, results if self._several else (results,))][: self._count]
        returned = self._trace.finish(tensors, self._numbers)
        # The commonest results need no nesting to be built.
        if len(tensors) == 1 and returned is tensors[0]:
            self._pack = self._to_tensor
        elif self._several and _is_tuple_of(returned, tensors):
            self._pack = tuple
        return returned

    def _run_in_full(self, inputs: Arrays, leaves: Sequence[Any] | None, undo: Undo) -> Any:
        assert self.group is not None
        trace, arguments = self._trace, [leaves and leaves[at] for at in self._tensors_at]
        tensors: list[Any] = [*arguments, *self.guarded.fed_tensors, *(trace.carried() or ())]
        if self._copied_back:
            self._check_writes(tensors, inputs)
        if self.guarded.trains:
            own = [tensors[at] for at in self._copied_back if at >= len(arguments)]
            undo.note(self.group, trace.slots, own)
        try:
            results = self._replay(*inputs)
            results = [
                self._large.get(*it) for it in enumerate(results if self._several else [results])
            ]
        except BadIndexError as error:
            raise self._checks.explain(error) from None
        finally:
            self._large.clear()
        begin_commit()  # the replay has not begun it, if only Python changes state
        for at, position in self._copied_back.items():
            overwrite(tensors[at], result_tensor(results[position]))
            _increment_version([tensors[at]])
        _increment_version(self._written)
        outputs = [*map(result_tensor, results[: self._count])]
        for at, dtype in self._narrow.items():
            outputs[at] = outputs[at].to(dtype)
        for at in trace.on_cpu:
            outputs[at] = outputs[at].cpu()
        returned = trace.finish(outputs, self._numbers)
        if reached := [tensors[self._wanted[name]] for name in self.step.reached_inputs]:
            grads = map(result_tensor, results[-len(reached) :])
            torch.autograd.backward(reached, [it.to(t.device) for t, it in zip(reached, grads)])
        return returned

    def _check_writes(self, tensors: list[Any], inputs: Arrays) -> None:
        for at in self._copied_back:
            if tensors[at].is_neg() or torch._debug_has_internal_overlap(tensors[at]) == 1:
                raise Refused(
                    "the function writes in place to a tensor that is expanded or negated: "
                    "give it a clone()"
                )
        given = map(array_of, tensors) if self._on_gpu else inputs[: len(tensors)]
        state = [p.state.array for p in self.guarded.parameters]
        if overlapping([*given, *state], self._copied_back):
            raise Refused(
                "the function writes in place to a tensor that shares its memory with an argument "
                "or with a tensor of the model: give it a clone()"
            )


def _is_tuple_of(item: Any, tensors: list[torch.Tensor]) -> bool:
    return type(item) is tuple and len(item) == len(tensors) and all(map(is_, item, tensors))
