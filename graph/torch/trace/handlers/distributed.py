"""Refuses the uses of `torch.distributed` inside a traced function."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

from graph.torch.trace.interception import intercepts
from graph.torch.trace.modes import OP_HANDLERS, handles
from graph.torch.trace.recording import Recorder

_COLLECTIVES = [
    getattr(torch.ops.c10d, name.removeprefix("c10d::"))
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("c10d::")
]


@intercepts(DistributedDataParallel, "forward")
def _refuse_wrapper(recorder: Recorder, /, *args: Any, **kwargs: Any) -> NoReturn:
    """The wrapper averages gradients in hooks of PyTorch's backward, which a step never runs."""
    raise recorder.refuse(
        "a model that is wrapped in DistributedDataParallel cannot be compiled: give "
        "compile_step the bare module, model.module, and comm=torch.distributed.group.WORLD"
    )


@handles(OP_HANDLERS, *_COLLECTIVES)
def _refuse_collective(recorder: Recorder, op: Any, args: dict[str, Any]) -> NoReturn:
    raise recorder.refuse(
        f"{op} talks to other ranks, which a compiled step does only for comm=: return the tensor, "
        "and call torch.distributed outside the step"
    )
