"""Activations and normalisations, written out."""

from __future__ import annotations

from math import inf, pi, sqrt
from typing import Any

import torch

from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten
from graph.torch.rewrites.casts import cast_from
from graph.torch.rewrites.matching import Both, Either, Match, Named, Op, Pattern, Sum, Tensor
from graph.torch.rewrites.replacing import Emitter, replaces

x, weight, bias = Tensor("x"), Tensor("weight"), Tensor("bias")
_PRODUCTS = aten.mul, aten.div

_CUBIC = sqrt(2 / pi) * (x + 0.044715 * x**3) | sqrt(2 / pi) * x * (1 + 0.044715 * x**2)


@replaces(0.5 * x * (1 + Op(aten.tanh, self=_CUBIC)), *_PRODUCTS)
def tanh_gelu(found: Match, emit: Emitter) -> Var:
    return emit(aten.gelu.default, found["x"], approximate="tanh")


@replaces(0.5 * x * (1 + Op(aten.erf, aten.special_erf, self=x / sqrt(2))), *_PRODUCTS)
def gelu(found: Match, emit: Emitter) -> Var:
    return emit(aten.gelu.default, found["x"])


@replaces(x * Op(aten.sigmoid, self=x) | x / (1 + Op(aten.exp, self=-x)), *_PRODUCTS)
def silu(found: Match, emit: Emitter) -> Var:
    return emit(aten.silu.default, found["x"])


class _LastAxes(Pattern):
    """A `dim` that lists the last axes of x. It gives their sizes the name "shape"."""

    def match(self, item: Any, found: Match) -> Any:
        shape = found["x"].shape
        if shape and isinstance(item, list) and item:
            axes = sorted(it % len(shape) for it in item)
            if axes == [*range(len(shape))][-len(axes) :]:
                yield from Named("shape").match([*shape[-len(axes) :]], found)


def _mean(of: Pattern) -> Pattern:
    return Op(aten.mean, self=of, dim=_LastAxes(), keepdim=True)


def _normalised(values: Pattern, variance: Pattern) -> Pattern:
    scaled = values * Sum(Named("eps", lambda it: 0 <= it < inf), [variance]) ** -0.5
    return scaled * weight | scaled


def _is_bfloat16(item: Var) -> bool:
    return item.dtype == torch.bfloat16


def _fits(found: Match) -> bool:
    """The weight and the bias may have leading axes of size 1, which do not broadcast x."""
    shape = tuple(found["shape"])
    given = [it.shape for it in (found["weight"], found["bias"]) if it is not None]
    return all(it == (*[1] * (len(it) - len(shape)), *shape) for it in given)


def _norm(found: Match, emit: Emitter, op: Any) -> Var | None:
    if not _fits(found):
        return None
    names = [name for name in ("weight", "bias") if found[name] is not None]
    affine = {name: emit.reshape(found[name], found["shape"]) for name in names}
    return emit(op, found["x"], found["shape"], eps=found["eps"], **affine)


_CENTRED = x - _mean(x)
_VARIANCE = Either(
    _mean(_CENTRED**2),
    Both(
        Op(aten.var, self=x, dim=_LastAxes(), unbiased=False, correction=0, keepdim=True),
        Named("variance", lambda it: "dim" in it.call.args),
    ),
)
_ARGUMENTS: dict[str, Any] = {
    "input": x,
    "normalized_shape": Named("shape"),
    "eps": Named("eps"),
    "cudnn_enable": Named("cudnn"),
}


# Layer norm comes first, since it is also the RMS norm of centred values.
@replaces(_normalised(_CENTRED, _VARIANCE), *_PRODUCTS)
@replaces(Op(aten.layer_norm, **_ARGUMENTS) * weight, aten.mul)
@replaces(Op(aten.layer_norm, **_ARGUMENTS, weight=Named("weight")) + bias, aten.add)
def layer_norm(found: Match, emit: Emitter) -> Var | None:
    return _norm(found, emit, aten.layer_norm.default)


# T5 scales the bfloat16 tensor of which x is a cast.
@replaces(_normalised(x | Named("narrow", _is_bfloat16), _mean(x**2)), *_PRODUCTS)
@replaces(Op(aten.rms_norm, **_ARGUMENTS) * weight, aten.mul)
def rms_norm(found: Match, emit: Emitter) -> Var | None:
    if found["narrow"] not in (None, cast_from(found["x"], torch.bfloat16)):
        return None
    return _norm(found, emit, aten.rms_norm.default)
