"""Runs one plan of a region on PyTorch's tensors, as a node of its autograd."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch
from torch._C._autograd import _get_current_graph_task_keep_graph
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._C._dynamo.guards import _empty_strided_cpu
from torch._dynamo.types import FrameAction, FrameExecStrategy

from graph.compile.function import FunctionPlan, Layout
from graph.core.collector import collecting_rarely
from graph.core.leaves import Input
from graph.core.saver import SavedTensors
from graph.core.transaction import begin_commit, transaction
from graph.engines.errors import BadIndexError, GraphError
from graph.engines.tensor import row_major
from graph.torch.backend.options import Options, Untraceable
from graph.torch.backend.results import Results
from graph.torch.errors import Refused
from graph.torch.lower.lowering import Lowering
from graph.torch.tensors.dtypes import NARROW_INTEGERS, backend_problem, held_as, torch_dtype
from graph.torch.tensors.generator import generator_state, undo_draws
from graph.torch.trace.symbols import Numbers
from graph.torch.trace.tracing import Trace

with torch.inference_mode(False):
    _PLAIN_KEYS = torch._C._dispatch_keys(_empty_strided_cpu((), (), torch.float32))
_address = torch._C.TensorBase.data_ptr


class Compiled:
    """The plan of a trace, for the shapes and strides of these tensors."""

    @collecting_rarely
    def __init__(
        self,
        trace: Trace,
        results: Results,
        tensors: Sequence[torch.Tensor],
        numbers: Numbers,
        options: Options,
    ) -> None:
        self._trace, results = trace, results.specialise(numbers)
        program, floats = trace.specialise(numbers), trace.floats(numbers)
        self._count = len(tensors)
        self._set_numbers(numbers)
        given = [*tensors, *self._extras]
        self._converted = [at for at, t in enumerate(given) if _held(t) is not t]
        given = [*map(_held, given)]
        leaves = [Input(f"input {at}", held_as(t.dtype)) for at, t in enumerate(given)]
        lowering = Lowering(for_autograd=True)
        try:
            values = lowering.lower(program, leaves, floats)
        except Refused as error:
            raise Untraceable(None, str(error)) from error
        options.report_fallbacks({str(call): reason for call, reason in lowering.fallbacks})
        self._checks = lowering.checks
        self._fixed = {at - len(given): repr(number) for at, number in lowering.fixed.items()}

        outputs, self.written = program.outputs, trace.written
        strides = [*results.strides, *[row_major(it.shape) for it in outputs[trace.returned :]]]
        layouts = [Layout(it.shape, s, held_as(it.dtype)) for it, s in zip(outputs, strides)]
        tracked = [at < self._count and results.tracked[at] for at in self.written]
        self._tracked = tracked
        flows = [it.requires_grad for it in outputs[: trace.returned]] + tracked
        roots = [at for at, it in enumerate(flows) if it and not torch.is_inference_mode_enabled()]
        self.constant_outputs = [at for at in range(len(outputs)) if at not in roots]
        wanted = [at for at, t in enumerate(given) if roots and t.requires_grad]
        inputs = [(leaf, _layout_of(t)) for leaf, t in zip(leaves, given)]
        self.plan = FunctionPlan(options.engine, inputs, [*zip(values, layouts)], wanted, roots)
        self._differentiable = bool(wanted)
        self._outputs = [_allocation(layout) for layout in layouts]
        self._narrow = [
            (at, it.dtype) for at, it in enumerate(outputs) if it.dtype in NARROW_INTEGERS
        ]
        self._overwritten = [at for at in self.plan.saved_inputs if at in self.written]
        self._saved_layouts = [inputs[at][1] for at in self.plan.saved_inputs]
        self._gradients = [((*t.shape,), row_major(t.shape), t.dtype) for t in given]
        self._returned, self._sources = trace.returned, results.sources
        plain = [(self._count + at, ()) for at in range(len(outputs))]
        self._is_plain = self._sources == plain and not (self._narrow or self.written)
        self._grad_enabled = trace.grad_enabled, results.grad_enabled

    def holds_for(self, numbers: Numbers) -> bool:
        """Whether it serves a call with the same layouts and integers, and perhaps other floats."""
        if not self._trace.guard(numbers):
            return False
        floats = self._trace.floats(numbers)
        return all(repr(floats[at]) == text for at, text in self._fixed.items())

    def with_numbers(self, numbers: Numbers) -> Compiled:
        """Another thread may be running this one, so its floats stay as they are."""
        other = copy.copy(self)
        other._set_numbers(numbers)
        return other

    def _set_numbers(self, numbers: Numbers) -> None:
        trace = self._trace
        floats = [
            torch.tensor(it, dtype=torch.float64, device="cpu") for it in trace.floats(numbers)
        ]
        self._extras = [*trace.captured, *floats]
        self._numbers = trace.finish([None] * trace.returned, numbers)[1]

    def writes_shared_memory(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether an input that it writes overlaps another, which the trace took to be apart."""
        storages = [*map(torch._C._storage_address, tensors)]
        if len(set(storages)) == len(storages):
            return False
        return any(
            other != at and storages[other] == storages[at] and _overlap(tensors[at], t)
            for at in self.written
            if at < len(tensors)
            for other, t in enumerate(tensors)
        )

    def run(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        before, after = self._grad_enabled
        given = [*tensors, *self._extras] if self._extras else tensors
        if self._is_plain and before == after and not self._converted:
            if not self._differentiable:
                return self.forward(given)[0]
            if before:
                return _apply(self, *given)
        with torch.enable_grad():
            results = self._run_in_full(given)
        torch._C._set_grad_enabled(after)
        return results

    @transaction(waits=False)
    def _run_in_full(self, given: Sequence[torch.Tensor]) -> list[Any]:
        held = list(given)
        for at in self._converted:
            held[at] = _held(held[at])
        for at in self._overwritten:  # backward needs the values from before the write
            held[at] = _laid_out(held[at], _layout_of(held[at]))
        outputs = [*(_apply(self, *held) if self._differentiable else self.forward(held)[0])]
        for at, dtype in self._narrow:
            outputs[at] = outputs[at].to(dtype)
        if self.written:
            begin_commit()
        for at, value, tracked in zip(self.written, outputs[self._returned :], self._tracked):
            (given[at] if tracked else given[at].detach()).copy_(value)
        items = [*given[: self._count], *outputs[: self._returned], *self._numbers]
        return [source.take(items) for source in self._sources]

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, SavedTensors, list[int]]:
        """The outputs, the saves, and the addresses that it was given."""
        plan, outputs = self.plan, (*starmap(_empty_strided_cpu, self._outputs),)
        addresses = [*map(_address, tensors), *map(_address, outputs)]
        if 0 in addresses and any(t.numel() and not _address(t) for t in tensors):
            raise GraphError("an input has no memory, as after its storage was resized to nothing")
        before = generator_state() if plan.draws else None
        try:
            seed = int(torch.randint(2**63 - 1, (), device="cpu")) if plan.draws else 0
            return outputs, plan.forward(addresses, seed), addresses
        except BaseException as error:
            if before is not None:
                undo_draws(before, 1)
            if isinstance(error, BadIndexError):
                raise self._checks.explain(error) from None
            raise

    def backward(
        self, ctx: Any, saves: SavedTensors, cotangents: Sequence[Any], retain: bool
    ) -> list[Any]:
        """A gradient or None for each argument of the node."""
        saved = ctx.saved_tensors  # it raises if one of them has been written since
        addresses = [*map(_address, saved)]
        if addresses != ctx.addresses:  # saved-tensor hooks have moved them, or `.data` was set
            pairs = zip(saved, self._saved_layouts)
            saved = [t if _layout_of(t) == was else _laid_out(t, was) for t, was in pairs]
            addresses = [*map(_address, saved)]
        cotangents = [None if it is None else _readable(it) for it in cotangents]
        strides = tuple([None if it is None else it.stride() for it in cotangents])
        plan = self.plan.backward_from(strides)
        grads = [*starmap(_empty_strided_cpu, map(self._gradients.__getitem__, plan.reached))]
        addresses += [_address(it) for it in cotangents if it is not None]
        addresses += map(_address, grads)
        self.plan.backward(plan, saves, addresses, retain)
        by_argument: list[Any] = [None] * (1 + self._count + len(self._extras))
        for at, grad in zip(plan.reached, grads):
            by_argument[1 + at] = grad
        return by_argument


class PinarenaFunction(torch.autograd.Function):
    """The context holds the call's pins, so they go when the outputs and their graph do."""

    @staticmethod
    def forward(ctx: Any, compiled: Compiled, *tensors: torch.Tensor) -> Any:
        outputs, ctx.saves, addresses = compiled.forward(tensors)
        saved_inputs = compiled.plan.saved_inputs
        ctx.compiled, ctx.addresses = compiled, [addresses[at] for at in saved_inputs]
        ctx.save_for_backward(*[tensors[at] for at in saved_inputs])
        ctx.set_materialize_grads(False)
        if compiled.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[at] for at in compiled.constant_outputs])
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise GraphError(
                "create_graph=True cannot go back through a function that was compiled with "
                'backend="pinarena". Call that part of the model uncompiled, or take the gradient '
                "inside a function that is given to graph.torch.compile_step"
            )
        saves, retain = ctx.saves, _get_current_graph_task_keep_graph()
        if saves is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but its saves have been "
                "released: pass retain_graph=True to the first backward"
            )
        if saves.sets and not retain:
            ctx.saves = None
        try:
            return (*ctx.compiled.backward(ctx, saves, cotangents, retain),)
        finally:
            if not retain:
                saves.release()


# `Function.apply` would look through every argument, in Python, for what torch.func leaves behind.
_apply = super(torch.autograd.Function, PinarenaFunction).apply
# Dynamo would try to compile these frames if a compiled function called `backward()`.
set_code_exec_strategy(
    PinarenaFunction.backward.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
)


def _held(t: torch.Tensor) -> torch.Tensor:
    """The input as a plain dense tensor, in a dtype that our kernels read."""
    return t.long() if t.dtype in NARROW_INTEGERS else _readable(t)


def _readable(t: torch.Tensor) -> torch.Tensor:
    """A tensor whose memory holds its values. Autograd also passes on gradients that are sparse,
    that only stand for zeros, or whose sign is a flag."""
    if type(t) is torch.Tensor and torch._C._dispatch_keys(t) == _PLAIN_KEYS:
        return t
    if torch._C._functorch.is_legacy_batchedtensor(t) or torch._C._functorch.is_batchedtensor(t):
        raise GraphError(
            'batched gradients cannot go back through backend="pinarena": leave out '
            "is_grads_batched=True or vectorize=True"
        )
    t = t.to_dense()
    if problem := backend_problem(t):
        raise GraphError(f"a gradient {problem}")
    return t.clone() if t._is_zerotensor() else t.resolve_neg()


def _layout_of(t: torch.Tensor) -> Layout:
    return Layout(tuple(t.shape), t.stride(), held_as(t.dtype))


def _allocation(layout: Layout) -> tuple[Any, ...]:
    return layout.shape, layout.strides, torch_dtype(layout.dtype)


def _laid_out(t: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A copy with these strides, which may overlap."""
    if t.shape != layout.shape:
        raise GraphError(
            f"a tensor had shape {layout.shape} in forward, and has {tuple(t.shape)} in backward: "
            "run forward again"
        )
    once = tuple([slice(None, None if stride else 1) for stride in layout.strides])
    copied = _empty_strided_cpu(*_allocation(layout))
    copied[once] = t[once]
    return copied


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(t: torch.Tensor) -> int:
        last = sum([(n - 1) * stride for n, stride in zip(t.shape, t.stride())])
        return _address(t) + (last + 1) * t.itemsize

    return bool(a.numel() and b.numel()) and _address(a) < end(b) and _address(b) < end(a)
