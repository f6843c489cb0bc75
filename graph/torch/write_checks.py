"""Finds the writes whose results depend on the order in which a kernel visits the elements."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from graph.torch.footprints import Footprint
from graph.torch.table import aten

_FILLS = (aten.fill_, aten.zero_)
_AT_INDICES = (
    *(aten.index_put_, aten.index_add_, aten.index_copy_, aten.index_reduce_, aten.put_),
    *(aten.scatter_, aten.scatter_add_, aten.scatter_reduce_),
)


def overlap_objection(op: Any, target: torch.Tensor, others: list[torch.Tensor]) -> str | None:
    """Eager PyTorch refuses these where it can tell at once, and else gives arbitrary numbers."""
    sharing = [it for it in others if torch._C._is_alias_of(it, target)]
    written = _footprint(target)
    if op.overloadpacket in _FILLS or not written.size:
        return None
    if written.repeats:
        return f"{op} writes to a tensor whose elements share memory: clone() the tensor first"
    in_step = torch.Tag.pointwise in op.tags or op.overloadpacket is aten.copy_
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
