"""Records the ATen calls that Python code makes, and runs them on fake tensors.

PyTorch splits an op such as `linear` or `lstm` into smaller ones at its autograd dispatch keys. The
recorder switches those keys off, so that each op reaches it whole, and then runs the op with them
on. The fake tensors therefore have the `requires_grad` of real ones, and raise the same errors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from graph.torch.ir import schemas
from graph.torch.ir.program import (
    SOURCE,
    Call,
    Place,
    View,
    invoke,
    map_leaves,
    results_of,
    tensors_in,
)
from graph.torch.ir.schemas import aten, lookup
from graph.torch.trace.aliasing import Alias
from graph.torch.trace.fake_tensors import FakeTensors
from graph.torch.trace.modes import WHILE_RECORDING, FunctionMode, OpMode
from graph.torch.trace.stand_ins import HIDDEN_WRITES, STAND_INS
from graph.torch.trace.write_checks import WriteChecks, write_problem

_AUTOGRAD = (
    DispatchKeySet(DispatchKey.AutogradFunctionality)
    | DispatchKeySet(DispatchKey.AutogradOther)
    | DispatchKeySet(DispatchKey.AutogradNestedTensor)
    | DispatchKeySet(DispatchKey.ADInplaceOrView)
)
_DETACHING = (aten.detach.default, aten.view.dtype)
_READS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)


class Recorder(FakeTensors):
    """Its `calls` are the program so far."""

    def __init__(
        self,
        locate: Callable[[], Place] = Place,
        describe: Callable[[torch.Tensor], str] = lambda _: "a tensor",
    ) -> None:
        super().__init__(locate, describe)
        self.write_checks = WriteChecks()
        self.python_arguments: tuple[Any, ...] = ()
        """The arguments of the PyTorch function that the user's Python is calling."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            self._keys = (
                torch._C._dispatch_tls_local_include_set(),
                torch._C._dispatch_tls_local_exclude_set(),
            )
            for context in WHILE_RECORDING:
                stack.enter_context(context(self))
            stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD))
            stack.enter_context(OpMode(self))
            stack.enter_context(FunctionMode(self))
            yield
        if self.refusal is not None:
            raise self.refusal

    def record(self, op: Any, args: dict[str, Any]) -> Any:
        """Runs and records one call, whose arguments are by name."""
        self.place = self.locate()
        fakes = map_leaves(lambda it: self.fake(it) if isinstance(it, torch.Tensor) else it, args)
        operands = tensors_in(fakes)
        recorded = map_leaves(self.argument, fakes)
        written = schemas.written_arguments(op)
        targets = tensors_in([fakes[name] for name in written])
        shapes = [self.write_checks.note(t, self.place) for t in targets]
        try:
            with self.unrecorded():
                returned = invoke(lookup(STAND_INS, op) or op, op, fakes)
        except _READS_VALUES:
            raise self.refuse_reading(op) from None
        except fake_tensor.UnsupportedOperatorException:
            if op.namespace == "aten" and self.symbols.vary:
                raise  # it may yet be traced with plain sizes
            raise self.refuse(
                f"PyTorch cannot tell the shape of the result of {op} without running it: give "
                "the op a shape function with torch.library.register_fake"
            ) from None
        for t, shape in zip(targets, shapes):
            root = self.alias(t).root
            is_own = not (self.alias(t).views_from(root) or root in self.inputs.values())
            if problem := write_problem(op, t, shape, operands, is_own):
                raise self.refuse(problem)
        if hidden := lookup(HIDDEN_WRITES, op):
            written += hidden(fakes)
        results = results_of(returned, fakes, written)
        for t in results:
            if problem := self.tensor_problem(t):
                raise self.refuse(f"the result of {op} {problem}")
            self.symbols.keep_simple(t.shape)
        changed = len(tensors_in([fakes[name] for name in written]))
        if written or not all(any(t is it for it in operands) for t in results):
            if written and (functional := schemas.functional_form(op)):
                op, written = functional, ()
                recorded = {n: recorded[n] for n in schemas.argument_types(op) if n in recorded}
            call = Call(op, recorded, [*map(self.new_var, results)], self.place, written)
            call.on_cpu = frozenset(n for n in fakes if all(t.is_cpu for t in tensors_in(fakes[n])))
            self.calls.append(call)
            self._bind_results(call, fakes, results, len(results) - changed)
        given = dict(zip(map(id, operands), tensors_in(args)))
        return given.get(id(returned), returned)

    def _bind_results(
        self, call: Call, args: dict[str, Any], results: list[torch.Tensor], returned: int
    ) -> None:
        operands = tensors_in(args)
        for position, (t, var) in enumerate(zip(results, call.results)):
            # An op such as broadcast_tensors views each operand, and those may share memory.
            candidates = [*operands[position:][:1], *operands]
            source = next((it for it in candidates if torch._C._is_alias_of(it, t)), None)
            if position >= returned:
                self.write(self.alias(t), var, var.requires_grad)
            elif source is None:
                self.bind(t, Alias(var))
            elif id(t) not in self._aliases:
                view = View(call.op, map_leaves(partial(self._held, source), args), position)
                detached = call.op in _DETACHING or not torch.is_grad_enabled()
                self.bind(t, self.alias(source).viewed(var, view, detached))

    def _held(self, source: torch.Tensor, item: Any) -> Any:
        return SOURCE if item is source else self.argument(item)
