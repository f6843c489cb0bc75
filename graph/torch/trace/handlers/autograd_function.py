"""Records a `torch.autograd.Function`: its forward as calls, and its backward as a program."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx, _is_setup_context_defined
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils.checkpoint import CheckpointFunction

from graph.torch.ir.program import Builtin, Program, Var
from graph.torch.trace.handlers.backward_hooks import NOTE, hook_module
from graph.torch.trace.handlers.higher_order import reentrant_checkpoint
from graph.torch.trace.handlers.untraced_function import (
    backward_name,
    record_untraced,
    write_result,
)
from graph.torch.trace.interception import intercepts
from graph.torch.trace.recording import Recorder
from graph.torch.trace.sections import Section, record_builtin

FUNCTION = Builtin("autograd.Function")
"""(outputs, inputs, saved, backward, name, nests): the outputs. The program `backward` takes their
gradients, the call's own results, and `saved`, and gives the gradients of the inputs. It is None if
the class defines none. `nests` says whether it may be differentiated."""
IN_BACKWARD = Builtin("backward")
"""(name): the gradients that a backward is given. Nothing outside that may depend on them."""
_PYTORCHS_OWN: dict[type, Any] = {
    BackwardHookFunction: hook_module,
    CheckpointFunction: reentrant_checkpoint,
}


class _Context(FunctionCtx):
    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    output_grad_dtypes: Any = None

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors


@intercepts(Function, "apply")
def _apply(recorder: Recorder, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch._C._are_functorch_transforms_active():
        return original(function, *args, **kwargs)
    return record_function(recorder, function, args, kwargs)


def record_function(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """In place of `function.apply`."""
    args, kwargs = _by_position(function, args, kwargs)
    if function in _PYTORCHS_OWN:
        return _PYTORCHS_OWN[function](recorder, *args, **kwargs)
    section = Section(recorder)
    try:
        returned = _Application(recorder, function, args, kwargs).record()
        section.check()
        return returned
    except Exception as error:
        if recorder.refusal is None and not _reads_values(error) and recorder.symbols.vary:
            raise  # it may yet be traced with plain sizes
        # A refusal goes on to a way out, which is not needed here.
        reason = re.split(r", and |, which ", str(recorder.refusal))[0]
        reason = reason if recorder.refusal else repr(error)
    section.undo()
    return record_untraced(recorder, function, args, kwargs, reason)


@intercepts(torch._C._functions, "DelayedError")  # type: ignore[attr-defined]
def _once_differentiable(recorder: Recorder, *_: Any) -> None:
    """`once_differentiable` asks for this node when its backward runs under `create_graph`."""
    raise RuntimeError("this backward has no derivative")


def _by_position(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Backward returns a gradient for each argument up to the last one that was given. With a
    `setup_context`, the defaults count as given."""
    has_setup = _is_setup_context_defined(function.setup_context)
    if not (kwargs or has_setup):
        return args, kwargs
    signature = inspect.signature(function.forward)
    bound = signature.bind(*args, **kwargs) if has_setup else signature.bind(None, *args, **kwargs)
    named = [at + 1 for at, name in enumerate(signature.parameters) if name in kwargs]
    bound.apply_defaults()
    return bound.args if has_setup else bound.args[1 : max([1 + len(args), *named])], bound.kwargs


def _reads_values(error: Exception) -> bool:
    return isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode)


class _Application:
    """One call of `apply`."""

    def __init__(
        self, recorder: Recorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._recorder, self._function, self._args, self._kwargs = recorder, function, args, kwargs
        self._ctx = _Context(tuple([torch.is_tensor(it) and it.requires_grad for it in args]))
        needs = self._ctx.needs_input_grad if torch.is_grad_enabled() else ()
        self._inputs = {at: recorder.var(args[at]) for at, it in enumerate(needs) if it}

    def record(self) -> Any:
        recorder, ctx = self._recorder, self._ctx
        returned = self._forward()
        outputs = [*returned] if isinstance(returned, tuple) else [returned]
        tracked = [at for at, it in enumerate(outputs) if self._is_tracked(it)]
        for at, it in enumerate(outputs):
            if at not in tracked and torch.is_tensor(it) and it.requires_grad:
                outputs[at] = it if _among(it, ctx.dirty_tensors) else it.detach()
        if tracked:
            raw = [outputs[at] for at in tracked]
            args: dict[str, Any] = {"outputs": [*map(recorder.var, raw)]}
            results = record_builtin(recorder, FUNCTION, args, raw, [True] * len(raw))
            call = recorder.calls.pop()
            for at, t, result in zip(tracked, raw, results):
                outputs[at] = result
                if _among(t, ctx.dirty_tensors) or not _among(t, self._args):
                    ctx.to_save = [result if it is t else it for it in ctx.to_save]
            args |= self._backward(outputs, tracked, call.results)
            recorder.calls.append(call)
            for at, t in zip(tracked, raw):
                if _among(t, ctx.dirty_tensors):
                    outputs[at] = write_result(recorder, t, outputs[at])
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]

    def _forward(self) -> Any:
        function, args = self._function, self._args
        with torch.no_grad():
            if not _is_setup_context_defined(function.setup_context):
                return function.forward(self._ctx, *args, **self._kwargs)
            returned = function.forward(*args, **self._kwargs)
            function.setup_context(self._ctx, args, returned)
            return returned

    def _is_tracked(self, output: Any) -> bool:
        is_float = torch.is_tensor(output) and output.is_floating_point()
        return bool(self._inputs) and is_float and not _among(output, self._ctx.non_differentiable)

    def _backward(self, outputs: list[Any], tracked: list[int], own: list[Var]) -> dict[str, Any]:
        """The other arguments of the call. A backward is traced as it usually runs, and then as
        `create_graph` would run it. The second serves for both, if it succeeds."""
        inputs, program, nests = self._inputs, None, False
        if backward_name(self._function):
            inputs, program, is_pure = self._trace(outputs, tracked, own, False)
            section = Section(self._recorder)
            with suppress(Exception):
                if is_pure:
                    inputs, program, nests = self._trace(outputs, tracked, own, True)
            section.undo()
        return {
            "inputs": [*inputs.values()],
            "saved": program.inputs[2 * len(own) :] if program else [],
            "backward": program and program.copy(),
            "name": self._function.__name__,
            "nests": nests,
        }

    def _trace(
        self, outputs: list[Any], tracked: list[int], own: list[Var], nests: bool
    ) -> tuple[dict[int, Var], Program, bool]:
        """The inputs that get a gradient, the program, and whether it leaves its saves whole."""
        recorder, function, section = self._recorder, self._function, Section(self._recorder)
        likes, args = [outputs[at] for at in tracked], {"name": function.__name__}
        seeds = record_builtin(recorder, IN_BACKWARD, args, likes, [nests] * len(likes))
        variables = [*recorder.calls[-1].results, *own]
        with torch.set_grad_enabled(nests):
            given = dict(zip(tracked, seeds))
            grads = [given[at] if at in given else self._zeros(it) for at, it in enumerate(outputs)]
            for at, dtype in enumerate(self._ctx.output_grad_dtypes or ()):
                if dtype is not None and (grad := grads[at]) is not None:
                    grads[at] = grad.to(dtype)
            boxed = (grads,) if function.boxed_grads_call else grads
            found = self._checked(getattr(function, backward_name(function))(self._ctx, *boxed))
            program = section.program(variables, [*map(recorder.var, found.values())])
        section.check()
        lasting = recorder.inputs.values()
        if any(root in lasting for root, _ in section.written):
            raise recorder.refuse("its backward writes to a buffer or an argument")
        if any(it.op is NOTE for it in program.calls):
            raise recorder.refuse("its backward registers a hook")
        is_pure = not section.writes_outside
        section.undo()
        return {at: self._inputs[at] for at in found}, program, is_pure

    def _zeros(self, output: Any) -> torch.Tensor | None:
        materialize = self._ctx.materialize_grads and torch.is_tensor(output)
        return torch.zeros_like(output) if materialize else None

    def _checked(self, returned: Any) -> dict[int, torch.Tensor]:
        """By position, each gradient that is needed, in the shape and dtype of its input."""
        grads, count = returned if isinstance(returned, tuple) else (returned,), len(self._args)
        if len(grads) < count or any(it is not None for it in grads[count:]):
            raise RuntimeError(f"its backward returns {len(grads)} gradients for {count} arguments")
        return {
            at: grads[at].sum_to_size(self._args[at].shape).to(self._args[at].dtype)
            for at in self._inputs
            if grads[at] is not None
        }


def _among(item: Any, items: Sequence[Any]) -> bool:
    return any(item is it for it in items)
