"""Indexing by an integer tensor with no axes, as in `x[x.argmax()]` or `queue[pointer] = y`.

PyTorch would read the number, and select at it. Here it stays a tensor, and the result is still a
view: it follows writes to its source, and takes writes itself.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from graph.torch.ir.program import SOURCE, View, leaves_of
from graph.torch.tensors.dtypes import MASKS
from graph.torch.trace.aliasing import PICK
from graph.torch.trace.handlers.value_reads import known_value
from graph.torch.trace.modes import FUNCTION_HANDLERS, handles
from graph.torch.trace.recording import Recorder


@handles(FUNCTION_HANDLERS, torch.Tensor.__getitem__)
def _get(recorder: Recorder, t: torch.Tensor, index: Any) -> torch.Tensor:
    return torch.Tensor.__getitem__(*_picked(recorder, t, index))


@handles(FUNCTION_HANDLERS, torch.Tensor.__setitem__)
def _set(recorder: Recorder, t: torch.Tensor, index: Any, value: Any) -> None:
    torch.Tensor.__setitem__(*_picked(recorder, t, index), value)


def _picked(recorder: Recorder, t: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """The tensor at those parts of the index that are such integers, and the other parts."""
    parts = [*index] if type(index) is tuple else [index]
    if not (places := [at for at, it in enumerate(parts) if _is_unknown_integer(recorder, it)]):
        return t, index
    counts = [*map(_axes_indexed_by, parts)]
    if (spare := t.ndim - sum(counts)) < 0:
        raise IndexError(f"too many indices for tensor of dimension {t.ndim}")
    for at in reversed(places):
        axis = sum(counts[:at]) + spare * any(it is ... for it in parts[:at])
        t = _pick(recorder, recorder.fake(t), axis, parts.pop(at))
    return t, (*parts,)


def _is_unknown_integer(recorder: Recorder, part: Any) -> bool:
    if not isinstance(part, torch.Tensor) or part.ndim or part.is_floating_point():
        return False
    return part.dtype not in MASKS and known_value(recorder, part) is None


def _axes_indexed_by(part: Any) -> int:
    if isinstance(part, torch.Tensor):
        return part.ndim if part.dtype in MASKS else 1
    if isinstance(part, np.ndarray):
        return part.ndim if part.dtype in (np.bool_, np.uint8) else 1
    if isinstance(part, list | tuple) and part and isinstance(part[0], list | tuple):
        return 1 + _axes_indexed_by(part[0]) if isinstance(next(leaves_of(part), 0), bool) else 1
    return int(not (part is None or part is ... or isinstance(part, bool)))


def _pick(recorder: Recorder, t: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    recorder.place = recorder.locate()
    tracks = torch.is_grad_enabled()
    with recorder.unrecorded():
        result = t.select(axis, 0)
        like = recorder.new_var(result)
    view = View(PICK, {"self": SOURCE, "indices": [*[None] * axis, recorder.var(index)]}, 0)
    var = recorder.emit(PICK, view.args_for(recorder.var(t)), like, like.requires_grad)
    recorder.bind(result, recorder.alias(t).viewed(var, view, not tracks))
    return result
