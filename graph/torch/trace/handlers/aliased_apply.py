"""Records an `autograd.Function` that is called by a name that was bound before the trace, as after
`gelu = Gelu.apply`.

Such a name leads straight to C++, which cannot be replaced. But that code asks the class for the
maker of its context, and then for its `forward`. It is given a `forward` that records the whole
call, and it then hangs the results on a node of autograd's that never runs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.function import Function, FunctionMeta

from graph.torch.trace.handlers.autograd_function import record_function
from graph.torch.trace.interception import intercepts
from graph.torch.trace.recording import Recorder

_substitutes: dict[tuple[Recorder, type, str], Any] = {}
"""What a recorder's next lookup of a class's `forward` or `setup_context` is to find."""


@intercepts(FunctionMeta, "__getattribute__")
def _attribute(recorder: Recorder, original: Any, function: Any, name: str) -> Any:
    found = original(function, name)
    if name == "_backward_cls" and issubclass(function, Function):
        return partial(_new_context, recorder, function, found)
    return _substitutes.pop((recorder, function, name), found)


def _new_context(recorder: Recorder, function: Any, make: Callable[[], Any]) -> Any:
    ctx = make()
    forward = partial(_forward, recorder, function, ctx, torch.is_grad_enabled())
    _substitutes[recorder, function, "forward"] = forward
    return ctx


def _forward(
    recorder: Recorder, function: Any, ctx: Any, grad_enabled: bool, /, *args: Any, **kwargs: Any
) -> Any:
    takes_context = bool(args) and args[0] is ctx
    args = args[takes_context:]
    earlier_writes = len(recorder.writes)
    dirty, constant = [], []

    def prepared(output: Any) -> Any:
        """The node must not give a history to a real tensor, or to one that had none."""
        if not torch.is_tensor(output):
            return output
        if tracked := grad_enabled and not recorder.fake(output).is_leaf:
            output = recorder.fake(output)
        else:
            constant.append(output)
        if not any(output is it for it in args):
            return output
        if any(root is recorder.alias(output).root for root, _ in recorder.writes[earlier_writes:]):
            dirty.append(output)
        elif tracked:
            return output.view_as(output)  # C++ would take this view under no_grad
        return output

    with torch.set_grad_enabled(grad_enabled):
        returned = record_function(recorder, function, args, kwargs)
        returned = (*map(prepared, returned),) if type(returned) is tuple else prepared(returned)
    ctx.mark_dirty(*dirty)
    ctx.mark_non_differentiable(*constant)
    if not takes_context:
        _substitutes[recorder, function, "setup_context"] = lambda *_: None
    return returned
