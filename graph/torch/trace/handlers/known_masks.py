"""Ops whose shapes depend on a mask or on counts, where those follow from constants and shapes.

`x[~torch.eye(n, dtype=bool)]` is an example. With any other mask they are refused.
"""

from __future__ import annotations

from typing import Any

import torch

from graph.torch.ir.program import invoke
from graph.torch.ir.schemas import aten
from graph.torch.tensors.dtypes import MASKS
from graph.torch.trace.handlers.storage import constant, dispatch
from graph.torch.trace.handlers.value_reads import value_of
from graph.torch.trace.modes import OP_HANDLERS, handles
from graph.torch.trace.recording import Recorder


@handles(OP_HANDLERS, aten.index.Tensor)
def _index(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    x, indices = args["self"], list[torch.Tensor | None]()
    for it in args["indices"]:
        if it is None or it.dtype not in MASKS:
            indices.append(it)
            continue
        mask = value_of(recorder, it, op)
        if mask.shape != x.shape[len(indices) :][: mask.ndim]:
            raise IndexError(
                f"The shape of the mask {[*mask.shape]} does not match the shape of the indexed "
                f"tensor {[*x.shape]} from index {len(indices)}"
            )
        indices += [constant(recorder, along, it.device) for along in mask.nonzero().unbind(1)]
    return recorder.record(op, {"self": x, "indices": indices})


@handles(OP_HANDLERS, aten.masked_select.default)
def _masked_select(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    mask = value_of(recorder, args["mask"], op)
    x, _ = dispatch(recorder, aten.broadcast_tensors.default, [*args.values()])
    positions = torch.arange(int(x.numel())).view(x.shape).masked_select(mask)
    return dispatch(recorder, aten.take.default, x, constant(recorder, positions, x.device))


@handles(OP_HANDLERS, aten.nonzero.default, aten.nonzero_numpy, aten.argwhere, aten.where.default)
def _nonzero(recorder: Recorder, op: Any, args: dict[str, Any]) -> Any:
    (mask,) = args.values()
    found = op(value_of(recorder, mask, op))
    if isinstance(found, torch.Tensor):
        return constant(recorder, found, mask.device)
    return [constant(recorder, it, mask.device) for it in found]


@handles(OP_HANDLERS, aten.repeat_interleave.self_Tensor, aten.repeat_interleave.Tensor)
def _repeat(recorder: Recorder, op: Any, args: dict[str, Any]) -> torch.Tensor:
    if args["output_size"] is None:
        real = {"repeats": value_of(recorder, args["repeats"], f"{op} with no output_size")}
        if "self" in args:
            real["self"] = torch.empty((), dtype=torch.bool).expand(args["self"].shape)
        shape = invoke(op, op, args | real).shape
        args = args | {"output_size": shape[args.get("dim") or 0]}
    return recorder.record(op, args)
