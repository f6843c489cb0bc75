"""Ops that copy elements to other places: joining, repeating, reversing and padding."""

from __future__ import annotations

from math import prod

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.ir.program import Var
from graph.torch.ir.schemas import aten, prims
from graph.torch.lower.operands import cast, known
from graph.torch.lower.table import rule
from graph.torch.rules.views import axis_in, narrowed

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


@rule(aten.cat.default, aten.concat.default, aten.concatenate.default, prims.cat)
def cat(tensors: list[Operand], dim: int, result: Var) -> Value:
    """An operand of shape (0,) may be joined to any others. Empty operands stay if gradients flow,
    because what made them then gets zeros, and an optimizer treats those otherwise than None."""
    parts = [cast(x, result.dtype) for x in tensors if x.size or result.requires_grad]
    if not parts:
        return ops.broadcast_to(cast(0, result.dtype), result.shape)
    flat = [0 if axis == dim % result.ndim else n for axis, n in enumerate(result.shape)]
    parts = [x if x.ndim == result.ndim else known(x.reshape(flat)) for x in parts]
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, dim)


@rule(aten.stack.default)
def stack(tensors: list[Operand], dim: int, result: Var) -> Value:
    parts = [cast(x, result.dtype) for x in tensors]
    return parts[0].reshape(result.shape) if len(parts) == 1 else ops.stack(parts, dim)


@rule(aten.repeat.default)
def repeat(x: Operand, repeats: list[int]) -> Value:
    return ops.tile(x, repeats)


@rule(aten.repeat_interleave.self_int)
def repeat_interleave(x: Operand, repeats: int, dim: int | None, output_size: int | None) -> Value:
    return ops.repeat(x, repeats, dim if x.ndim else None)


@rule(aten.flip, prims.rev)
def flip(x: Operand, dims: list[int]) -> Value:
    return ops.flip(x, dims) if x.ndim and dims else x


@rule(aten.roll)
def roll(x: Operand, shifts: list[int], dims: list[int]) -> Value:
    return ops.roll(x, shifts, dims or None) if x.size > 1 else x


@rule(aten.tril)
def tril(x: Operand, diagonal: int) -> Value:
    return ops.tril(x, diagonal)


@rule(aten.triu)
def triu(x: Operand, diagonal: int) -> Value:
    return ops.triu(x, diagonal)


@rule(aten.pad, aten.constant_pad_nd)
def pad_(x: Operand, pad: list[int], mode: str = "constant", value: float | None = None) -> Value:
    """`pad` has a pair for each axis, from the last. A negative width cuts elements off: before
    they come round in a circular pad, and otherwise after."""
    pairs = {axis_in(-1 - i, x.ndim): pair for i, pair in enumerate(zip(pad[::2], pad[1::2]))}
    widths = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in pairs.items()}
    if max(pad, default=0) <= 0:
        return _cut(x, pairs)
    if mode == "circular":
        return ops.pad(_cut(x, pairs), widths, "wrap")
    return _cut(known(ops.pad(x, widths, _PAD_MODES[mode], value or 0)), pairs)


def _cut(x: Operand, pairs: dict[int, tuple[int, int]]) -> Operand:
    for axis, (before, after) in pairs.items():
        start = max(-before, 0)
        x = known(narrowed(x, axis, start, x.shape[axis] - start + min(after, 0)))
    return x


@rule(aten.pixel_shuffle)
def pixel_shuffle(x: Operand, upscale_factor: int, result: Var) -> Value:
    (height, width), n = x.shape[-2:], upscale_factor
    blocks = x.reshape(prod(result.shape[:-2]), n, n, height, width)
    return blocks.transpose(0, 3, 1, 4, 2).reshape(result.shape)


@rule(aten.pixel_unshuffle)
def pixel_unshuffle(x: Operand, downscale_factor: int, result: Var) -> Value:
    (height, width), n = result.shape[-2:], downscale_factor
    blocks = x.reshape(prod(x.shape[:-2]), height, n, width, n)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(result.shape)
