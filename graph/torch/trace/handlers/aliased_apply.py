"""Records an `autograd.Function` that is called by a name that was bound before the trace, as after
`gelu = Gelu.apply`.

Such a name leads straight to C++, which cannot be replaced. But that code asks the class for the
maker of its context, and then for its `forward`. It is given a `forward` that records the whole
call, and it then hangs the results on a node of autograd's that never runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.function import Function, FunctionMeta

from graph.torch.trace.handlers.autograd_function import record_function
from graph.torch.trace.interception import intercepts
from graph.torch.trace.recording import Recorder

_substitutes = threading.local()
"""By name, what the next lookup of `forward` or of `setup_context` is to find."""


@intercepts(FunctionMeta, "__getattribute__")
def _attribute(recorder: Recorder, original: Any, function: Any, name: str) -> Any:
    found = original(function, name)
    if name == "_backward_cls" and issubclass(function, Function):
        return partial(_new_context, recorder, function, found)
    return vars(_substitutes).pop(name, found)


def _new_context(recorder: Recorder, function: Any, make: Callable[[], Any]) -> Any:
    ctx = make()
    _substitutes.forward = partial(_forward, recorder, function, ctx, torch.is_grad_enabled())
    return ctx


def _forward(
    recorder: Recorder, function: Any, ctx: Any, grad_enabled: bool, /, *args: Any, **kwargs: Any
) -> Any:
    takes_context = bool(args) and args[0] is ctx
    args = args[takes_context:]
    versions = {id(t): t._version for t in args if torch.is_tensor(t)}
    dirty, constant = [], []

    def prepared(output: Any) -> Any:
        """The node must not give a history to a real tensor, or to one that had none."""
        if not torch.is_tensor(output):
            return output
        if tracked := grad_enabled and not recorder.fake(output).is_leaf:
            output = recorder.fake(output)
        else:
            constant.append(output)
        if versions.get(id(output), output._version) != output._version:
            dirty.append(output)
        elif tracked and id(output) in versions:
            return output.view_as(output)  # C++ would take this view under no_grad
        return output

    with torch.set_grad_enabled(grad_enabled):
        returned = record_function(recorder, function, args, kwargs)
        returned = (*map(prepared, returned),) if type(returned) is tuple else prepared(returned)
    ctx.mark_dirty(*dirty)
    ctx.mark_non_differentiable(*constant)
    if not takes_context:
        _substitutes.setup_context = lambda *_: None
    return returned
