"""The modes through which PyTorch's calls reach a recorder, and the calls that it treats apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from graph.torch.ir import schemas
from graph.torch.ir.schemas import lookup
from graph.torch.tensors.dtypes import autocast_problem

Handler = Callable[..., Any]
FUNCTION_HANDLERS: dict[Any, Handler] = {}
"""For PyTorch's Python functions and methods. Each takes the recorder and then their arguments."""
OP_HANDLERS: dict[Any, Handler] = {}
"""The same for ATen ops that are not recorded as they are. They run outside the recorder."""
WHILE_RECORDING: list[Handler] = []
"""Each takes the recorder, and gives a context manager that is open while the recorder is."""


def handles(table: dict[Any, Handler], *keys: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(keys, handler))
        return handler

    return register


class OpMode(TorchDispatchMode):
    def __init__(self, recorder: Any) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if op.namespace in ("prim", "profiler"):  # these ask for metadata, or only keep time
                return op(*args, **(kwargs or {}))
            handler = lookup(OP_HANDLERS, op) or type(self._recorder).record
            if torch.Tag.inplace_view in op.tags:
                handler = lookup(OP_HANDLERS, op) or OP_HANDLERS[torch.Tag.inplace_view]
            return handler(self._recorder, op, schemas.by_name(op, args, kwargs or {}))


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Any) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if problem := autocast_problem(self._recorder.device):  # an `OpMode` cannot see it
            raise self._recorder.refuse(problem)
        if (handler := FUNCTION_HANDLERS.get(func)) is not None:
            return handler(self._recorder, *args, **(kwargs or {}))
        outer, self._recorder.python_arguments = self._recorder.python_arguments, args
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._recorder.python_arguments = outer
