"""Finds the writes in place that eager PyTorch refuses, or for which it gives arbitrary numbers.

A program has no writes, so it could give each of these a meaning. But the model would then fail, or
train differently, when it went back to a plain loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from graph.torch.ir.footprints import Footprint
from graph.torch.ir.program import Place
from graph.torch.ir.schemas import aten
from graph.torch.tensors.history import nodes_behind

_FILLS = (aten.fill_, aten.zero_)
_AT_INDICES = (
    *(aten.index_put_, aten.index_add_, aten.index_copy_, aten.index_reduce_, aten.put_),
    *(aten.scatter_, aten.scatter_add_, aten.scatter_reduce_),
)


class StaleSave(NamedTuple):
    """A write to a tensor that backward will need as it was."""

    message: str
    is_error: bool
    """Eager's backward raises. After a write through `.data` it reads the new values instead."""


class WriteChecks:
    def __init__(self) -> None:
        self._writes: dict[torch.UntypedStorage, list[tuple[int, Place]]] = defaultdict(list)
        """For each write, the number of autograd's next node, and the line."""

    def note(self, t: torch.Tensor, place: Place) -> torch.Size:
        """Call it before the write. It gives the shape that `write_problem` takes."""
        self._writes[t.untyped_storage()].append((torch.autograd._get_sequence_nr(), place))
        return t.shape

    def stale_save(self, loss: torch.Tensor) -> StaleSave | None:
        found = [*self._stale_saves(loss)] if self._writes else []
        return max(found, key=lambda it: it.is_error, default=None)

    def _stale_saves(self, loss: torch.Tensor) -> Iterator[StaleSave]:
        for node in nodes_behind([loss]):
            for saved in _saves_of(node):
                writes = self._writes.get(saved.data.untyped_storage(), [])
                if later := [place for number, place in writes if number > node._sequence_nr()]:
                    message = f"at {later[0]}: this changes a tensor that {node.name()} has saved"
                    yield StaleSave(f"{message} for backward", _is_out_of_date(node))


def write_problem(
    op: Any, t: torch.Tensor, shape: torch.Size, operands: list[torch.Tensor], may_grow: bool
) -> str | None:
    """`t` has been written by the op, and had this shape before."""
    if t.shape != shape and not (may_grow and 0 in shape):
        return f"{op} would resize its out= tensor: give that the result's shape"
    written = _footprint(t)
    if op.overloadpacket in _FILLS or not written.size:
        return None
    if written.repeats:
        return f"{op} writes to a tensor whose elements share memory, as if expanded: clone() it"
    in_step = torch.Tag.pointwise in op.tags or op.overloadpacket is aten.copy_
    sharing = [it for it in operands if it is not t and torch._C._is_alias_of(it, t)]
    for read in map(_footprint, sharing) if in_step or op.overloadpacket in _AT_INDICES else ():
        same = _without_ones(read) == _without_ones(written)
        if not (in_step and same) and read.size and written.meets(read):
            return f"{op} reads memory that it also writes: clone() the tensor that it reads"
    return None


def _footprint(t: torch.Tensor) -> Footprint:
    """For the sizes of the call that is being traced. It adds no guard."""
    shape, strides = (tuple(map(optimization_hint, it)) for it in (t.shape, t.stride()))
    return Footprint((), shape, strides, optimization_hint(t.storage_offset()))


def _without_ones(footprint: Footprint) -> tuple[int, list[tuple[int, int]]]:
    return footprint.offset, [it for it in zip(footprint.shape, footprint.strides) if it[0] != 1]


@cache
def _names_of_saves(kind: Any) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def _saves_of(node: Any) -> list[Any]:
    found = [getattr(node, f"_raw{name}") for name in _names_of_saves(node.__class__)]
    saves = [it for each in found for it in (each if isinstance(each, tuple) else (each,))]
    return [it for it in saves if it.unpack_hook is None and it.data is not None]


def _is_out_of_date(node: Any) -> bool:
    try:
        for name in _names_of_saves(node.__class__):
            getattr(node, name)
    except RuntimeError:
        return True
    return False
