"""Rotary position embedding (RoPE). It is a rotation, so its gradient is the inverse rotation."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from math import inf
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.definition import Composite
from graph.core.expansion import Operand
from graph.core.leaves import apply
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import FLOAT64, INT64, widened
from graph.engines.errors import GraphError
from graph.engines.program import Program
from graph.engines.tensor import Spec, Tensor
from graph.ops.arguments import check_float, check_int
from graph.ops.concatenation import concatenate, stack
from graph.ops.slicing import arange
from graph.ops.trigonometric import cos, sin

__all__ = ["rotary_embedding"]


@cache
def _rotation(dtype: np.dtype, inverse: bool) -> Program:
    """(a, b, cos, sin) -> (a cos - b sin, b cos + a sin), or the inverse rotation."""
    first, second = ("add", "subtract") if inverse else ("subtract", "add")
    products = [("multiply", pair) for pair in ((0, 2), (1, 3), (1, 2), (0, 3))]
    return Program(dtype, 4, (), (*products, (first, (4, 5)), (second, (6, 7))), (8, 9))


# (position, frequency) -> (cos, sin). In float32 an angle at position 100,000 is out by 0.004.
_TABLES = Program(FLOAT64, 2, (), (("multiply", (0, 1)), ("cos", (2,)), ("sin", (2,))), (3, 4))


class Rotary(Composite):
    name = "rotary_embedding"
    floats = (0,)

    def __init__(self, heads: int, base: float, interleaved: bool) -> None:
        self.heads, self.base, self.interleaved = heads, base, interleaved

    def infer(self, x: Tensor, positions: Tensor | None) -> Spec:
        if x.ndim < 2 or x.shape[-1] % (2 * self.heads):
            raise GraphError(
                f"x {x.shape} must be (..., time, heads * dim), for {self.heads} heads, dim even"
            )
        if positions is not None:
            if positions.dtype != INT64:
                raise GraphError(f"positions must be integers, not {positions.dtype}")
            pairs = zip(positions.shape[::-1], x.shape[-2::-1])
            if positions.ndim >= x.ndim or any(n not in (1, full) for n, full in pairs):
                raise GraphError(f"positions {positions.shape} do not broadcast to {x.shape[:-1]}")
        return x.spec

    def define(self, ctx: Context, x: Operand, positions: Operand | None) -> Value:
        pairs = x.shape[-1] // (2 * self.heads)
        frequencies = self.base ** (arange(pairs).astype(FLOAT64) / -max(pairs, 1))
        times = arange(x.shape[-2]) if positions is None else positions
        angles = times[..., None, None] * frequencies
        c, s = cos(angles).astype(x.dtype), sin(angles).astype(x.dtype)
        heads = x.reshape((*x.shape[:-1], self.heads, 2 * pairs))
        if self.interleaved:
            a, b, join = heads[..., ::2], heads[..., 1::2], stack
        else:
            a, b, join = heads[..., :pairs], heads[..., pairs:], concatenate
        return join([a * c - b * s, b * c + a * s], -1).reshape(x.shape)

    def forward(self, ctx: Context, x: Tensor, positions: Tensor | None) -> Tensor:
        pairs = x.shape[-1] // (2 * self.heads)
        if positions is None:
            positions = _arange(ctx, x.shape[-2])
        exponents = ctx.empty((pairs,), FLOAT64)
        ctx.map("divide", exponents, _arange(ctx, pairs), -max(pairs, 1))
        frequencies = ctx.map("power", ctx.empty((pairs,), FLOAT64), self.base, exponents)
        tables = tuple(ctx.empty((*positions.shape, pairs), x.dtype) for _ in range(2))
        column = ctx.reshape(positions, (*positions.shape, 1))
        ctx.launch("map", tables, (column, frequencies), (_TABLES,))
        ctx.save(*tables)
        return self._rotate(ctx, x, tables, inverse=False)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (self._rotate(ctx, grad, ctx.saved, inverse=True),)

    def _rotate(self, ctx: Context, x: Tensor, tables: tuple[Tensor, ...], inverse: bool) -> Tensor:
        out = ctx.output()
        for_each_head = [ctx.reshape(t, (*t.shape[:-1], 1, t.shape[-1])) for t in tables]
        ins = (*self._halves(ctx, x), *for_each_head)
        ctx.launch("map", self._halves(ctx, out), ins, (_rotation(out.dtype, inverse),))
        return out

    def _halves(self, ctx: Context, x: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the second of every pair, each as (..., time, heads, dim / 2)."""
        dim = x.shape[-1] // self.heads
        x, last = ctx.reshape(x, (*x.shape[:-1], self.heads, dim)), x.ndim
        start, step = (1, 2) if self.interleaved else (dim // 2, 1)
        return x.narrow(last, 0, dim // 2, step), x.narrow(last, start, dim // 2, step)


@cache
def _two_tables(dtype: np.dtype, transposed: bool) -> Program:
    """(a, b, c, s, d, t) -> (a c - b s, b d + a t), or the transpose of that map."""
    pairs = ((0, 2), (1, 5), (1, 4), (0, 3)) if transposed else ((0, 2), (1, 3), (1, 4), (0, 5))
    first, second = ("add", "subtract") if transposed else ("subtract", "add")
    products = [("multiply", pair) for pair in pairs]
    return Program(dtype, 6, (), (*products, (first, (6, 7)), (second, (8, 9))), (10, 11))


class RotateHalves(Composite):
    """The rotation on given tables, which get no gradient. Its operands are x, the cosines and the
    sines for the first half of the result's last axis, and those for the second half."""

    name = "rotate_halves"
    narrow = True

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def infer(self, *operands: Tensor) -> Spec:
        return operands[0].spec

    def define(self, ctx: Context, *operands: Operand) -> Value:
        x, c, s, d, t = operands
        a, b = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
        return concatenate([a * c - b * s, b * d + a * t], -1)

    def forward(self, ctx: Context, *operands: Tensor) -> Tensor:
        ctx.save(*operands[1:])
        return self._rotate(ctx, operands[0], operands[1:], transposed=False)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return self._rotate(ctx, grad, ctx.saved, transposed=True), None, None, None, None

    def _rotate(
        self, ctx: Context, x: Tensor, tables: tuple[Tensor, ...], transposed: bool
    ) -> Tensor:
        """The result lies in memory as x does, so that joining its heads takes no copy."""
        last, half = x.ndim - 1, x.shape[-1] // 2
        order = [*sorted(range(last), key=lambda axis: -x.strides[axis]), last]
        x = x.permute(order)
        out = ctx.empty(*x.spec)
        outs, ins = ([it.narrow(last, at, half) for at in (0, half)] for it in (out, x))
        ins += [it.broadcast((*ctx.spec.shape[:-1], half)).permute(order) for it in tables]
        ctx.launch("map", tuple(outs), ins, (_two_tables(widened(x.dtype), transposed),))
        return out.permute([order.index(axis) for axis in range(x.ndim)])


def _arange(ctx: Context, n: int) -> Tensor:
    out = ctx.empty((n,), INT64)
    ctx.launch("arange", (out,), (), (0, 1))
    return out


def _rotary_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(2, 5, 12)), heads=2)
    yield Sample(rng.normal(size=(3, 2, 18)), rng.integers(0, 500, (3, 2)), base=500.0)
    yield Sample(rng.normal(size=(2, 3, 12)), rng.integers(0, 99, 3), heads=3, interleaved=True)
    yield Sample(rng.normal(size=(2, 0, 4)))


def _rotary_twin(
    torch: Any,
    x: Any,
    positions: Any = None,
    heads: int = 1,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Any:
    """Each pair is a complex number, and is multiplied by one of modulus 1."""
    pairs = x.shape[-1] // heads // 2
    positions = torch.arange(x.shape[-2]) if positions is None else positions
    angles = positions[..., None, None] * base ** (-torch.arange(pairs).double() / pairs)
    layout, axis = ((heads, pairs, 2), -1) if interleaved else ((heads, 2, pairs), -2)
    turned = torch.complex(*x.double().unflatten(-1, layout).unbind(axis)) * torch.exp(1j * angles)
    return torch.stack([turned.real, turned.imag], axis).flatten(-3).to(x.dtype)


@register(_rotary_samples, _rotary_twin)
def rotary_embedding(
    x: Any, positions: Any = None, heads: int = 1, base: float = 10000.0, interleaved: bool = False
) -> Value:
    """Turns pair i of each head of `x` (..., time, heads * dim) by `position * base**(-2i / dim)`.

    `positions` are integers that broadcast to (..., time), by default 0, 1, 2...: give them for
    chunks, padding and packing. A pair is (i, i + dim / 2), or (2i, 2i + 1) if `interleaved`.
    """
    if check_int(heads, "rotary_embedding: heads") < 1:
        raise GraphError(f"rotary_embedding: heads must be at least 1, not {heads}")
    if not 0 < check_float(base, "rotary_embedding: base") < inf:
        raise GraphError(f"rotary_embedding: base must be a positive number, not {base!r}")
    return apply(Rotary(int(heads), float(base), interleaved), x, positions, optional=(1,))
