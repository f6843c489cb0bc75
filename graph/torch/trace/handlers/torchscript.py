"""Runs TorchScript op by op while it is traced. Its own executor would join the ops of a function
that has run before into one node of autograd's, whose backward no trace sees."""

from __future__ import annotations

from typing import Any

import torch

from graph.torch.trace.interception import intercepts
from graph.torch.trace.recording import Recorder


@intercepts(torch.ScriptFunction, "__call__")
@intercepts(torch.ScriptMethod, "__call__")
def _interpret(recorder: Recorder, _: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [script.owner, *args] if isinstance(script, torch.ScriptMethod) else [*args]
    for argument in script.schema.arguments[len(given) :]:
        if argument.name not in kwargs and not argument.has_default_value():
            raise TypeError(f"{script.name}() is missing its argument {argument.name!r}")
        given.append(kwargs.pop(argument.name, argument.default_value))
    if kwargs or len(given) > len(script.schema.arguments):
        raise TypeError(f"{script.name}() was given more arguments than it takes: {script.schema}")
    return torch._C._jit_interpret_graph(script.inlined_graph, tuple(given))
