"""Records the ops that deal in a tensor's memory or layout, and not in its values."""

from __future__ import annotations

from typing import Any

import torch

from graph.torch import schemas
from graph.torch.aliasing import Alias
from graph.torch.dtypes import objection
from graph.torch.program import Var, invoke
from graph.torch.recording import FUNCTION_HANDLERS, OP_HANDLERS, Recorder, handles
from graph.torch.symbols import SYMBOLIC
from graph.torch.table import aten


@handles(OP_HANDLERS, aten.lift_fresh, aten.lift_fresh_copy)
def _constant(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    """`torch.tensor`, and its like, have made a real tensor from Python's numbers."""
    real = args["self"]
    if isinstance(real, torch._subclasses.FakeTensor):
        return real
    if problem := objection(real):
        raise recorder.refuse(f"the new tensor {problem}")
    with recorder.unrecorded():
        t = torch.empty(real.shape, dtype=real.dtype)
    recorder.bind(t, Alias(Var(tuple(real.shape), real.dtype, constant=real.clone())))
    return t


def _tensor_from(make: Any) -> Any:
    def handler(recorder: Recorder, data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args or not isinstance(data, SYMBOLIC):
            return make(data, *args, **kwargs)
        return torch.full((), data, **kwargs)  # torch.tensor would fix the number

    return handler


FUNCTION_HANDLERS.update({make: _tensor_from(make) for make in (torch.tensor, torch.as_tensor)})


@handles(OP_HANDLERS, torch.Tag.inplace_view)
def _change_layout(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    """After `x.unsqueeze_(0)`, `x` is a view of what it was before."""
    t, functional = args["self"], schemas.functional_form(op)
    is_input = recorder.alias(t) in recorder.inputs.values()
    if functional is None or is_input or op.overloadpacket in (aten.resize_, aten.set_):
        raise recorder.refuse(
            f"{op} changes the shape or the memory of a tensor in place, which a compiled step "
            "cannot do to this one: use the op that returns a new tensor"
        )
    view = (OP_HANDLERS.get(functional.overloadpacket) or Recorder.record)(
        recorder, functional, args
    )
    with recorder.unrecorded():
        invoke(op, op, args)
    recorder.bind(t, recorder.alias(view))
    return t


@handles(OP_HANDLERS, aten.as_strided)
def _as_strided(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    """Strides speak of memory, which a graph lays out as it likes. They keep their meaning only
    over a whole tensor that is contiguous, so the call is recorded on that."""
    t = recorder.fake(args["self"])
    root = recorder.root_of(t)
    if not root.is_contiguous() or root.requires_grad != t.requires_grad:
        raise recorder.refuse(
            f"{op} reads the memory of a tensor that is detached or not contiguous: call "
            ".clone(memory_format=torch.contiguous_format) on it first"
        )
    offset = t.storage_offset() if args["storage_offset"] is None else args["storage_offset"]
    return recorder.record(op, args | {"self": root, "storage_offset": offset})


@handles(FUNCTION_HANDLERS, torch.Tensor.data.__set__)
def _set_data(recorder: Recorder, t: torch.Tensor, value: torch.Tensor) -> None:
    if t.shape != value.shape or t.dtype != value.dtype:
        raise recorder.refuse(
            "this gives .data another shape or dtype, which a compiled step cannot do: "
            "do it before the step is called"
        )
    t.detach().copy_(value.detach())
