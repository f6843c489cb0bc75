"""The split into heads of `nn.MultiheadAttention`."""

from __future__ import annotations

from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.rewrites.matching import Both, Match, Named, Op, Pattern, Tensor
from graph.torch.rewrites.replacing import Emitter, replaces


def _reshaped(x: Pattern, name: str) -> Pattern:
    return Op(aten.view, aten.reshape, self=x, size=Named(name), shape=Named(name))


_MERGED = Both(Tensor("merged"), _reshaped(Tensor("x"), "inner"))
_TIME_SECOND = Op(aten.transpose, self=_MERGED, dim0=0, dim1=1)


@replaces(_reshaped(_TIME_SECOND, "outer"), aten.view, aten.reshape)
def split_heads(found: Match, emit: Emitter) -> Var | None:
    """The module goes from (time, batch, heads * dim) to (batch, heads, time, dim) by way of one
    axis for the batch and the heads. That would copy a slice of a projection, and its gradient."""
    merged, shape = found["merged"].shape, found.root.shape
    if len(merged) != 3 or len(shape) != 4 or shape[2:] != merged[::2]:
        return None
    batch, heads, time, dim = shape
    return emit.permute(emit.reshape(found["x"], (time, batch, heads, dim)), (1, 2, 0, 3))
