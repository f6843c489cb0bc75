"""Carries backward hooks over to the graph, where each is called at every step with real tensors.

A hook sees the whole gradient of its tensor, wherever it was registered. So the recorder only notes
it, and when the function has returned, has all the readers of that tensor read it through a `HOOK`.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from graph.engines.errors import GraphError
from graph.torch.ir.program import Builtin, Call, Program, Var, map_vars
from graph.torch.trace.closures import Closure
from graph.torch.trace.modes import FUNCTION_HANDLERS, WHILE_RECORDING, handles
from graph.torch.trace.recording import Recorder
from graph.torch.trace.sections import pass_through, position_of, record_builtin, repeated

HOOK = Builtin("hook")
"""(tensors, hook, held): the tensors, whose gradients pass through a `Hook` that needs `held`."""
GRAD = Builtin("torch.autograd.grad")
"""(outputs, seeds, inputs, last, hooks): the inputs' gradients. It calls the `Hook`s that it lists.
As in PyTorch, an input's own hooks change its result only if it is `last`: no other input lies
behind it."""
NOTE = Builtin("register_hook", effect=True)
"""(tensors, hook): it stands for a `HOOK` until the function has returned."""

Gradients = Sequence[torch.Tensor | None]


class Hook:
    """`function` takes a gradient, or None, for each of some tensors, and returns the same."""

    def __init__(self, function: Callable[[Gradients], Gradients], *tensors: torch.Tensor) -> None:
        self.function, self.closure = function, Closure(function)
        self.devices = [t.device for t in tensors]
        self.handles: dict[int, Any] | None = None
        """The dict behind the user's `RemovableHandle`. It is empty once the hook is removed."""
        self.in_backward = True
        """Whether it was still registered when the function returned."""
        self.retains: torch.Tensor | None = None
        """While tracing, the tensor of which it keeps the gradient."""

    @property
    def registered(self) -> bool:
        return self.handles is None or bool(self.handles)


def registered_hooks(recorder: Recorder) -> frozenset[Hook]:
    hooks = [it.args["hook"] for it in recorder.calls if it.op in (HOOK, NOTE)]
    return frozenset([it for it in hooks if it.registered])


def _in_turn(functions: Any, grads: Gradients) -> Gradients:
    """Calls the hooks of one tensor. The dict is read now, since a parameter's may change."""
    (grad,) = grads
    assert grad is not None
    for function in [*functions.values()]:
        if (changed := function(grad)) is None:
            continue
        if not (isinstance(changed, torch.Tensor) and changed.dtype == grad.dtype):
            given = getattr(changed, "dtype", type(changed).__name__)
            raise GraphError(f"a hook must return None or a tensor of {grad.dtype}, not {given}")
        grad = changed
    return [grad]


def _note(recorder: Recorder, t: torch.Tensor, hook: Hook) -> None:
    args = {"tensors": [recorder.var(t)], "hook": hook}
    recorder.calls.append(Call(NOTE, args, [], recorder.locate()))


@handles(FUNCTION_HANDLERS, torch.Tensor.register_hook)
def _register_hook(recorder: Recorder, t: torch.Tensor, hook: Any) -> RemovableHandle:
    if not t.requires_grad:
        return t.register_hook(hook)  # it raises
    if recorder.fake(t) is not t:
        _register_outside(recorder)
    if getattr(hook, "__globals__", None) is vars(torch.autograd.graph):
        raise recorder.refuse(
            "register_multi_grad_hook works only inside PyTorch's own backward: use "
            "Tensor.register_hook on each of the tensors"
        )
    noted = Hook(partial(_in_turn, {0: hook}), t)
    noted.handles = OrderedDict()
    handle = RemovableHandle(noted.handles)
    noted.handles[handle.id] = hook
    _note(recorder, t, noted)
    return handle


@handles(FUNCTION_HANDLERS, torch.Tensor.register_post_accumulate_grad_hook)
def _register_outside(recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    raise recorder.refuse(
        "this adds a hook to a parameter, which would gain one more at each call: register it "
        "once, outside the function"
    )


class Retained:
    """Keeps a gradient until the step hands it to its caller, as the `.grad` of a result."""

    grad: torch.Tensor | None = None

    def __call__(self, grads: Gradients) -> Gradients:
        self.grad = grads[0]
        return grads

    def give_to(self, t: torch.Tensor) -> None:
        t.grad, self.grad = self.grad, None


@handles(FUNCTION_HANDLERS, torch.Tensor.retain_grad)
def _retain_grad(recorder: Recorder, t: torch.Tensor) -> None:
    t.retain_grad()
    if recorder.fake(t) is t:
        hook = Hook(Retained(), t)
        hook.retains = t
        _note(recorder, t, hook)


def retained_outputs(program: Program) -> list[tuple[int, Retained]]:
    found = {}
    for call in program.calls:
        if call.op is HOOK and isinstance(kept := call.args["hook"].function, Retained):
            # Other hooks stand between it and the tensor's readers.
            found[call.args["tensors"][0]] = found[call.results[0]] = kept
        elif call.op is HOOK and call.args["tensors"][0] in found:
            found[call.results[0]] = found[call.args["tensors"][0]]
    return [(at, found[var]) for at, var in enumerate(program.outputs) if var in found]


class _ModuleNode:
    """Stands for the node of autograd's on which `nn.Module` hangs its full backward hooks."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tracked = [t.requires_grad for t in tensors]
        self._specs = [(tuple(t.shape), t.dtype, t.device) for t in tensors]

    def name(self) -> str:
        return "BackwardHookFunctionBackward"

    def register_hook(self, function: Any) -> None:
        self._function = function

    def __call__(self, grads: Gradients) -> Gradients:
        given = iter(grads)
        each = tuple([next(given) if it else None for it in self._tracked])
        filled = [
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(each, self._specs)
        ]
        changed = self._function(tuple(filled), each) or each
        return [grad for grad, it in zip(changed, self._tracked) if it]


def hook_module(recorder: Recorder, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """In place of the function through which `nn.Module` passes its inputs, and its outputs."""
    tracked = [t for t in tensors if t.requires_grad]
    node = _ModuleNode(tensors)
    args = {"tensors": [*map(recorder.var, tracked)], "hook": Hook(node, *tracked), "held": []}
    hooked = iter(record_builtin(recorder, HOOK, args, tracked, [True] * len(tracked)))
    return tuple([next(hooked) if t.requires_grad else t for t in tensors])


class _GradFn:
    """A fake tensor's `grad_fn`. That node never runs, so it takes no hooks."""

    def __init__(self, recorder: Recorder, node: Any) -> None:
        self._recorder, self._node = recorder, node

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook", "next_functions"):
            raise self._recorder.refuse(
                "a compiled step has no autograd nodes on which to put a hook: use "
                "Tensor.register_hook, or Module.register_full_backward_hook"
            )
        return getattr(self._node, name)


@handles(FUNCTION_HANDLERS, torch.Tensor.grad_fn.__get__)  # type: ignore[attr-defined]
def _grad_fn(recorder: Recorder, t: torch.Tensor) -> Any:
    is_ours = sys._getframe(2).f_globals.get("__name__", "").startswith("graph.torch.")
    if is_ours or t.grad_fn is None or torch._C._functorch.is_functorch_wrapped_tensor(t):
        return t.grad_fn
    call = recorder.var(t).call
    if call is not None and call.op is HOOK:
        return call.args["hook"].function
    return _GradFn(recorder, t.grad_fn)


@contextmanager
def _placing_hooks(recorder: Recorder) -> Iterator[None]:
    yield
    for var, t in recorder.captured.items():
        if t._backward_hooks and var.requires_grad:
            hook = Hook(partial(_in_turn, t._backward_hooks), t)
            for call in recorder.calls:
                if call.op is GRAD:
                    call.args["hooks"] |= {hook}
            _place(recorder, var, hook)
    notes = [it for it in recorder.calls if it.op is NOTE]
    recorder.calls[:] = [it for it in recorder.calls if it.op is not NOTE]
    # Each goes in before the ones that are there, so it runs after them in backward.
    heads: dict[Var, Var] = {}
    for note in sorted(notes, key=lambda it: it.args["hook"].retains is not None):
        hook, (var,) = note.args["hook"], note.args["tensors"]
        if hook.retains is not None:
            var, hook.retains = recorder.var(hook.retains), None
        hook.in_backward = hook.registered
        heads[var] = _place(recorder, heads.get(var, var), hook)
    calls = [it for it in recorder.calls if it.op is HOOK]
    for call in calls:
        call.args["held"] = [*map(recorder.argument, call.args["hook"].closure.find())]
    for call in calls:
        call.args["hook"].closure.release()
        _compute_first(recorder, call)


WHILE_RECORDING.append(_placing_hooks)


def _place(recorder: Recorder, var: Var, hook: Hook) -> Var:
    """Returns the variable that goes into the hook, and so gets the gradient that comes out."""
    calls, before, after = recorder.calls, var, var
    if var.call is not None:
        before = pass_through(recorder, var, HOOK, hook=hook, held=[])
    elif readers := [it for it in calls if var in it.operands]:
        after = replace(var)
        for call in readers:
            call.args = map_vars(lambda it: after if it is var else it, call.args)
        args = {"tensors": [var], "hook": hook, "held": []}
        calls.insert(position_of(calls, readers[0]), Call(HOOK, args, [after], readers[0].place))
    for call in calls:
        if call.op is GRAD:
            inputs = zip(call.args["inputs"], call.args["last"])
            call.args["inputs"] = [before if it is after and last else it for it, last in inputs]
    return before


def _compute_first(recorder: Recorder, call: Call) -> None:
    """A hook may hold tensors that are computed after its own, and even from it. Their calls move
    up, and those that read a hook's result are made again from what goes into it."""
    calls, at = recorder.calls, position_of(recorder.calls, call)
    held = [it for it in call.args["held"] if isinstance(it, Var)]
    needed, sources = set(held), []
    for it in reversed(calls[at:] if held else ()):
        if not needed.isdisjoint(it.results):
            needed.update(it.args["tensors"] if it.op is HOOK else it.operands)
            sources.append(it)
    renamed: dict[Var, Var] = {}
    first = []
    for it in reversed(sources):
        if it.op is HOOK:
            renamed.update(zip(it.results, [renamed.get(x, x) for x in it.args["tensors"]]))
        elif renamed.keys().isdisjoint(it.operands):
            del calls[position_of(calls, it)]
            first.append(it)
        elif _draws(it) and _is_read_elsewhere(it, calls, held):
            raise recorder.refuse(
                "a hook holds a random tensor that was drawn from the hook's own tensor: register "
                "the hook on a tensor that is computed after the draw",
                place=it.place,
            )
        else:
            first += repeated([it], renamed)
    calls[at:at] = first
    call.args["held"] = map_vars(lambda it: renamed.get(it, it), call.args["held"])


def _draws(call: Call) -> bool:
    switched_off = any(call.args.get(name) == 0 for name in ("train", "p", "dropout", "dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(call.op, "tags", ()) and not switched_off


def _is_read_elsewhere(draw: Call, calls: list[Call], held: list[Var]) -> bool:
    """Whether what follows from it takes part in the gradient, and is not only held by hooks."""
    follows = set(draw.results)
    for call in calls:
        if call.op is not HOOK and not follows.isdisjoint(call.operands):
            follows.update(call.results)
    return any(it.requires_grad for it in follows.difference(held))
