"""Log-probabilities of which only one a row is read. Fused, they are never in memory."""

from __future__ import annotations

from math import prod

import torch

from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.rewrites.matching import Both, Match, Named, Op, Tensor
from graph.torch.rewrites.replacing import Emitter, replaces

_NO_REDUCTION, _NO_CLASS = 0, -(2**63)

x = Tensor("x")
_LOG_SOFTMAX = Op(aten.log_softmax, self=x, dim=Named("dim"), dtype=Named("dtype"))
_RESHAPED = Op(aten.view, aten.reshape, self=_LOG_SOFTMAX, size=Named("size"), shape=Named("size"))
_OPTIONS = "target", "weight", "reduction", "ignore_index"
_NLL_LOSS = Op(
    aten.nll_loss_nd,
    aten.nll_loss,
    self=Both(Named("log_probs"), _LOG_SOFTMAX | _RESHAPED),
    **{name: Named(name) for name in _OPTIONS},
)
_GATHER = Op(aten.gather, self=_LOG_SOFTMAX, dim=Named("axis"), index=Named("index"))


def _is_last(dim: int, of: Var) -> bool:
    return of.ndim > 0 and dim % of.ndim == of.ndim - 1


@replaces(x - Op(aten.logsumexp, self=x, dim=[Named("dim")], keepdim=True), aten.sub)
def log_softmax(found: Match, emit: Emitter) -> Var:
    return emit(aten.log_softmax.int, found["x"], found["dim"])


@replaces(_NLL_LOSS, aten.nll_loss_nd, aten.nll_loss)
def cross_entropy(found: Match, emit: Emitter) -> Var | None:
    logits, shape = found["x"], found["log_probs"].shape
    if logits.shape == shape:
        same_classes = found["dim"] % len(shape) == min(1, len(shape) - 1)
    else:
        same_classes = _is_last(found["dim"], logits) and shape[1:] == logits.shape[-1:]
    if not same_classes:
        return None
    options = [found[name] for name in _OPTIONS]
    op = aten.cross_entropy_loss.default
    return emit(op, emit.reshape(logits, shape), *options, shape=found.root.shape)


@replaces(_GATHER, aten.gather)
def selected_log_prob(found: Match, emit: Emitter) -> Var | None:
    logits, index = found["x"], found["index"]
    along_last = _is_last(found["dim"], logits) and _is_last(found["axis"], logits)
    if not along_last or (index.shape, index.dtype) != ((*logits.shape[:-1], 1), torch.int64):
        return None
    rows = prod(index.shape)
    operands = emit.reshape(logits, (rows, logits.shape[-1])), emit.reshape(index, (rows,))
    op = aten.cross_entropy_loss.default
    losses = emit(op, *operands, None, _NO_REDUCTION, _NO_CLASS, shape=(rows,))
    return emit(aten.neg.default, emit.reshape(losses, index.shape))
