"""A trace at one set of sizes: its graph, and the way of a call's tensors into it and out of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch

from graph import ops
from graph.compile.group import StepGroup
from graph.compile.step import Step
from graph.core.context import Context, copy_program
from graph.core.leaves import Input, apply
from graph.core.op import Op
from graph.core.state import State
from graph.core.value import Value
from graph.engines.base import Engine
from graph.engines.errors import BadIndexError
from graph.engines.tensor import Spec, Tensor
from graph.executor import Graph
from graph.torch.dtypes import HELD_AS, NARROW_INTEGERS
from graph.torch.errors import Refused
from graph.torch.guards import Guarded
from graph.torch.lowering import Lowering
from graph.torch.memory import array_of, overlapping
from graph.torch.program import Program
from graph.torch.tracing import numbers_of

Arrays = list[np.ndarray]
_from_numpy, _increment_version = torch.from_numpy, torch._C._increment_version


class _Assign(Op):
    """(x, parameter, value): `x`. The parameter, which may train, gets the value once the pass has
    succeeded, and before an optimizer updates it."""

    name = "assign"

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, x: Tensor, parameter: Tensor, value: Tensor) -> Spec:
        return x.spec

    def forward(self, ctx: Context, x: Tensor, parameter: Tensor, value: Tensor) -> Tensor:
        value = ctx.copy(ctx.empty(*value.spec), value)  # it may view state that changes first
        ctx.defer("map", (parameter,), (value,), (copy_program(value.dtype),))
        return x

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (grad,)


class Specialised:
    """A call gives it an array for each leaf of the arguments, floats too."""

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
        program, lowering = trace.specialise(self._numbers), Lowering(fallback)
        self._graph = self._build(program, lowering, engine, rng)
        self.fallbacks, self._checks = lowering.fallbacks, lowering.checks
        first = len(program.inputs) - len(trace.floats(self._numbers))
        self.fixed = {at - first: repr(number) for at, number in lowering.fixed.items()}
        """By position among the trace's floats, those that are a part of the graph."""
        self.draws = bool(self._graph.schedule.streams or self._graph.schedule.draws)
        self.writes = bool(self._copied_back or trace.slots)
        """Whether it needs `run_and_write`, and not just `run`."""
        self.writes_arguments = any(at < guarded.arguments for at, _ in self._copied_back)
        self.is_plain = not (self._floats_at or guarded.fed or trace.slots)
        """Whether the graph's inputs are just the call's tensors."""
        self._pack: Callable[[list[Any]], Any] | None = None
        self.step: Step
        self.group: StepGroup | None = None
        self.last_used = 0

    def _build(self, program: Program, lowering: Lowering, engine: Engine, rng: State) -> Graph:
        trace = self._trace
        borrowed = {
            at: p
            for at, p in enumerate(self.guarded.borrowed, self.guarded.arguments)
            if p is not None
        }
        inputs = {
            at: Input(f"input {at}", HELD_AS[var.dtype])
            for at, var in enumerate(program.inputs)
            if at not in borrowed
        }
        leaves = [
            inputs[at] if at in inputs else borrowed[at].value()
            for at in range(len(program.inputs))
        ]
        values = lowering.lower(program, leaves, trace.floats(self._numbers))
        self._count = count = len(values) - len(trace.written)
        self._narrow = [
            (at, var.dtype)
            for at, var in enumerate(program.outputs[:count])
            if var.dtype in NARROW_INTEGERS
        ]
        outputs: list[Value] = values[:count] or [ops.zeros(())]
        self._copied_back: list[tuple[int, int]] = []
        """The positions of an input that the function writes, and of the output with its value."""
        self._written: list[torch.Tensor] = []
        updates = {}
        for at, value in zip(trace.written, values[count:]):
            if (p := borrowed.get(at)) is None:
                self._copied_back.append(([*inputs].index(at), len(outputs)))
                outputs.append(value)
                continue
            self._written.append(p.tensor)
            if p.tensor.requires_grad:
                outputs[0] = apply(_Assign(), outputs[0], p, p.as_stored(value))
            else:
                updates[p] = p.as_stored(value)
        self._several = len(outputs) > 1
        return Graph(outputs, engine, rng, [it.name for it in inputs.values()], updates=updates)

    def join(self, group: StepGroup) -> None:
        self.step, self.group = Step(self._graph, group), group

    def leave(self) -> None:
        """Lets go of its group, and so of that one's workspace."""
        if self.group is not None:
            self.group = None
            del self.step

    def inputs(self, arrays: Arrays) -> Arrays | None:
        """The graph's inputs. None if it does not hold for these floats, or for what the modules'
        attributes hold now."""
        trace = self._trace
        inputs = [arrays[at] for at in self._tensors_at] + self.guarded.fed
        if trace.slots:
            if (carried := trace.carried()) is None:
                return None
            inputs += [array_of(t.resolve_neg()) for t in carried]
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
        return inputs

    def run(self, inputs: Arrays) -> Any:
        """The function's result."""
        try:
            results = self.step(*inputs)
        except BadIndexError as error:
            raise self._checks.explain(error) from None
        if self._written:
            _increment_version(self._written)
        if self._pack is None:
            return self._finish(results if self._several else (results,))
        return self._pack(map(_from_numpy, results) if self._several else results)

    def run_and_write(self, inputs: Arrays, leaves: Sequence[Any] | None) -> Any:
        """It needs the `leaves` only if it writes arguments. A skipped update leaves the model as
        it was."""
        assert self.group is not None
        guarded, arguments = self.guarded, [leaves and leaves[at] for at in self._tensors_at]
        fed = [t for t, p in zip(self._trace.captured, guarded.borrowed) if p is None]
        tensors = [*arguments, *fed, *(self._trace.carried() or ())]
        self._check_writes(tensors, inputs)
        skipped, before = self.group.skipped, [slot.get() for slot in self._trace.slots]
        try:
            results = self.step(*inputs)
        except BadIndexError as error:
            raise self._checks.explain(error) from None
        results, was_skipped = (
            results if self._several else (results,),
            self.group.skipped > skipped,
        )
        for at, position in self._copied_back:
            if at < len(arguments) or not was_skipped:
                np.copyto(inputs[at], results[position], casting="unsafe")
                _increment_version([tensors[at]])
        _increment_version(self._written)
        returned = self._finish(results)
        for slot, item in zip(self._trace.slots, before if was_skipped else ()):
            slot.set(item)
        return returned

    def _check_writes(self, tensors: list[Any], inputs: Arrays) -> None:
        written = [at for at, _ in self._copied_back]
        for at in written:
            if tensors[at].is_neg() or torch._debug_has_internal_overlap(tensors[at]) == 1:
                raise Refused(
                    "the function writes in place to a tensor that is expanded or negated: "
                    "give it a clone()"
                )
        state = [p.state.array for p in self.guarded.parameters] if written else []
        if written and overlapping([*inputs[: len(tensors)], *state], written):
            raise Refused(
                "the function writes in place to a tensor that shares its memory with an argument "
                "or with a tensor of the model: give it a clone()"
            )

    def _finish(self, results: Sequence[np.ndarray]) -> Any:
        tensors = [*map(_from_numpy, results[: self._count])]
        for at, dtype in self._narrow:
            tensors[at] = tensors[at].to(dtype)
        returned = self._trace.finish(tensors, self._numbers)
        # The commonest results need no nesting to be built.
        if not (self._narrow or self._trace.slots or self._copied_back):
            if len(tensors) == 1 and returned is tensors[0]:
                self._pack = _from_numpy
            elif self._several and _is_tuple_of(returned, tensors):
                self._pack = tuple
        return returned


def _is_tuple_of(item: Any, tensors: list[torch.Tensor]) -> bool:
    return type(item) is tuple and len(item) == len(tensors) and all(map(is_, item, tensors))
