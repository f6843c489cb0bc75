"""Casts between bfloat16 and float32, around an op that computes in float32 anyway."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.rewrites.matching import Both, Match, Named, Op, Pattern, Tensor, op_of
from graph.torch.rewrites.replacing import Emitter, replaces

_CASTS = aten.to, aten._to_copy, aten.type_as
_ROW_OPS = aten.softmax, aten.log_softmax, aten.layer_norm, aten.rms_norm


def cast_from(item: Var, dtype: torch.dtype) -> Any:
    """The tensor of this dtype that the item is a cast of, or None. Gradients flow through it."""
    x = item.call.operands[0] if item.call and op_of(item) in _CASTS else None
    return x if x and (x.dtype, x.requires_grad) == (dtype, item.requires_grad) else None


class _Widened(Pattern):
    """A cast of a bfloat16 "x"."""

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        if item.dtype == torch.float32 and (x := cast_from(item, torch.bfloat16)):
            yield found.extended([item.call], x=x)


class _RoundedRows(Pattern):
    """A float32 "call" on the rows of a bfloat16 "x", whose result is cast back."""

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        wide = cast_from(item, torch.float32)
        if item.dtype == torch.bfloat16 and op_of(wide) in _ROW_OPS:
            found = found.extended([item.call, wide.call], call=wide.call)
            yield from (Tensor("x") | _Widened()).match(wide.call.operands[0], found)


@replaces(_RoundedRows(), *_CASTS)
def without_casts(found: Match, emit: Emitter) -> Var:
    call = found["call"]
    options = {name: None if name == "dtype" else it for name, it in [*call.args.items()][1:]}
    return emit(call.op, found["x"], **options, shape=found.root.shape)


_RESHAPED = Op(aten.view, aten.reshape, self=_Widened(), size=Named("size"), shape=Named("size"))
_OPTIONS = "target", "weight", "reduction", "ignore_index", "label_smoothing"
_CROSS_ENTROPY = Op(
    aten.cross_entropy_loss,
    self=Both(Named("logits"), _Widened() | _RESHAPED),
    **{name: Named(name) for name in _OPTIONS},
)


@replaces(_CROSS_ENTROPY, aten.cross_entropy_loss)
def narrow_logits(found: Match, emit: Emitter) -> Var:
    """The loss stays float32."""
    logits = emit.reshape(found["x"], found["logits"].shape)
    options = [found[name] for name in _OPTIONS]
    return emit(aten.cross_entropy_loss.default, logits, *options, shape=found.root.shape)
