"""Casts from bfloat16 to float32 and back, around an op that computes in float32 anyway."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from graph.torch.program import Var
from graph.torch.rewrites.matching import Match, Pattern, Tensor, op_of
from graph.torch.rewrites.replacing import Emitter, replaces
from graph.torch.table import aten

_CASTS = aten.to, aten._to_copy, aten.type_as
_ROW_OPS = aten.softmax, aten.log_softmax, aten.layer_norm, aten.rms_norm


def cast_from(item: Var, dtype: torch.dtype) -> Any:
    """The tensor of this dtype that the item is a cast of, or None."""
    source = item.call.operands[0] if item.call and op_of(item) in _CASTS else None
    return source if source and source.dtype == dtype else None


class _RoundedRows(Pattern):
    """A float32 "call" on the rows of a bfloat16 "x", whose result is cast back."""

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        wide = cast_from(item, torch.float32)
        if item.dtype != torch.bfloat16 or op_of(wide) not in _ROW_OPS:
            return
        x, found = wide.call.operands[0], found.extended([item.call, wide.call], call=wide.call)
        yield from Tensor("x").match(cast_from(x, torch.bfloat16) or x, found)


@replaces(_RoundedRows(), *_CASTS)
def without_casts(found: Match, emit: Emitter) -> Var:
    call = found["call"]
    options = {name: None if name == "dtype" else it for name, it in [*call.args.items()][1:]}
    return emit(call.op, found["x"], **options, shape=found.root.shape)
