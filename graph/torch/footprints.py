"""Which elements of a tensor a view shows, and the ops that read and replace those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch

from graph import ops
from graph.core.context import Context
from graph.core.expansion import Operand, full
from graph.core.gradients import SparseGradient, Window
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.value import Value
from graph.engines.dtypes import INT64, is_float
from graph.engines.tensor import Shape, Spec, Tensor, row_major
from graph.ops.take import SliceGradients
from graph.torch.errors import Unsupported
from graph.torch.program import Var, View
from graph.torch.table import aten


@dataclass(frozen=True)
class Footprint:
    """A strided view of a tensor of shape `whole`, as if that were contiguous."""

    whole: Shape
    shape: Shape
    strides: Shape
    offset: int

    @staticmethod
    def of(t: torch.Tensor, whole: Shape) -> Footprint:
        strides = [stride if n > 1 else 0 for n, stride in zip(t.shape, t.stride())]
        return Footprint(whole, (*t.shape,), (*strides,), t.storage_offset() if t.numel() else 0)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def repeats(self) -> bool:
        """Whether it shows an element more than once."""
        reach = 0
        for stride, n in sorted(zip(self.strides, self.shape)) if self.size else ():
            if n > 1 and stride <= reach:
                return not stride or np.unique(self._table()).size < self.size
            reach += stride * (n - 1)
        return False

    @property
    def last(self) -> int:
        return self.offset + sum(stride * (n - 1) for n, stride in zip(self.shape, self.strides))

    @property
    @lru_cache(maxsize=4096)  # noqa: B019  (a footprint is only numbers)
    def box(self) -> list[tuple[int, int]] | None:
        """Its first and last index along each axis of the whole. None if it runs off the end of an
        axis into the next row, as a view of the flattened tensor does."""
        low = high = self._index(self.offset)
        for n, stride in zip(self.shape, self.strides):
            high = [at + step * (n - 1) for at, step in zip(high, self._index(stride))]
        return [*zip(low, high)] if all(at < n for at, n in zip(high, self.whole)) else None

    def avoids(self, other: Footprint) -> bool:
        """True only if the two have no element in common."""
        if self.last < other.offset or other.last < self.offset:
            return True
        return any(a[1] < b[0] or b[1] < a[0] for a, b in zip(self.box or (), other.box or ()))

    def meets(self, other: Footprint) -> bool:
        """Whether the two have an element in common. It is slower than `avoids`, and exact."""
        apart = self.last < other.offset or other.last < self.offset
        return not apart and bool(np.isin(self._table(), other._table()).any())

    def within(self, ctx: Context, x: Tensor) -> Tensor:
        """The view itself. It copies only if the strides of `x` do not allow it."""
        if x.contiguous or not self.size:
            return Tensor(x.buffer, x.offset + self.offset, self.shape, self.strides, x.dtype)
        if self.box is None:
            return self.within(ctx, ctx.contiguous(x))
        offset, *strides = [
            sum(at * stride for at, stride in zip(self._index(it), x.strides))
            for it in (self.offset, *self.strides)
        ]
        return Tensor(x.buffer, x.offset + offset, self.shape, (*strides,), x.dtype)

    @property
    def span(self) -> tuple[int, int, int] | None:
        """As (axis, start, stop), if it is all of one range along a single axis."""
        cut = [
            (axis, low, high + 1)
            for axis, (low, high) in enumerate(self.box or ())
            if high + 1 - low < self.whole[axis]
        ]
        filled = self.size == prod(high + 1 - low for low, high in self.box or ())
        return cut[0] if len(cut) == 1 and filled else None

    def _index(self, position: int) -> list[int]:
        index = []
        for stride in row_major(self.whole):
            at, position = divmod(position, stride)
            index.append(at)
        return index

    def _table(self) -> np.ndarray:
        steps = np.ix_(*[np.arange(n) * stride for n, stride in zip(self.shape, self.strides)])
        return np.asarray(sum(steps, self.offset))


def footprint_of(x: Var, views: Sequence[View]) -> Footprint | None:
    """What the views show, each taken of the one before. None if that needs `x` to be laid out in
    another way, as a flat view of its transpose does."""
    t = whole = torch.empty(x.shape, dtype=x.dtype, device="meta")
    for view in views:
        if view.op is aten.as_strided.default and not t.is_contiguous():
            return None
        try:
            t = view(t)
        except RuntimeError:
            return None
        if t.dtype != x.dtype or not torch._C._is_alias_of(t, whole):
            return None
    return Footprint.of(t, x.shape)


def positions_of(x: Var, views: Sequence[View]) -> torch.Tensor:
    """For each element that the views show, its position in the flattened `x`."""
    t = torch.arange(x.size).view(x.shape)
    for view in views:
        if view.op is not aten.view.dtype:
            t = view(t.contiguous())
        elif view.args["dtype"] != x.dtype:
            raise Unsupported("it writes to a tensor through a view of another dtype")
    return t


class Read(Op):
    """A footprint of its operand, as a view."""

    name = "as_strided"
    narrow = True

    def __init__(self, footprint: Footprint) -> None:
        self.footprint = footprint

    def infer(self, x: Tensor) -> Spec:
        return Spec(self.footprint.shape, x.dtype)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        return self.footprint.within(ctx, x)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[SparseGradient]:
        footprint, spec = self.footprint, ctx.inputs[0]
        if not footprint.repeats:
            return (Window(spec, grad, lambda total: footprint.within(ctx, total), footprint.span),)
        positions = ctx.empty((prod(spec.shape),), INT64)
        ctx.launch("arange", (positions,), (), (0, 1))
        return (
            SliceGradients(spec, (1, positions.size, 1), footprint.within(ctx, positions), grad),
        )

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        zeros, flat = full((x.size,), grad.dtype, 0), grad.reshape(grad.size)
        return (ops.scatter_add(zeros, 0, self.positions(), flat).reshape(x.shape),)

    def positions(self) -> Value:
        """Those of the footprint's elements in the flattened operand, along one axis."""
        everything = ops.arange(prod(self.footprint.whole)).reshape(self.footprint.whole)
        return apply(self, everything).reshape(self.footprint.size)


class Write(Op):
    """A copy of its first operand, with each of the others in a footprint. No element is in two."""

    name = "write"
    narrow = True

    def __init__(self, footprints: Sequence[Footprint]) -> None:
        self.footprints = footprints
        self._covers = sum(it.size for it in footprints) == prod(footprints[0].whole)

    def infer(self, x: Tensor, *values: Tensor) -> Spec:
        return x.spec

    def forward(self, ctx: Context, x: Tensor, *values: Any) -> Tensor:
        out = ctx.empty(*x.spec) if self._covers else ctx.copy(ctx.empty(*x.spec), x)
        for footprint, value in zip(self.footprints, values):
            if footprint.size:
                ctx.copy(footprint.within(ctx, out), value)
        return out

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor | None]:
        if not is_float(grad.dtype):
            return []
        if not all(it.box for it in self.footprints):
            grad = ctx.contiguous(grad)
        dx = None
        if ctx.needs[0] and self._covers:
            dx = ctx.full((), grad.dtype, 0).broadcast(grad.shape)
        elif ctx.needs[0]:
            dx = self.forward(ctx, grad, *[0] * len(self.footprints))
        return [dx, *[it.within(ctx, grad) for it in self.footprints]]

    def vjp(self, ctx: Context, grad: Operand, *operands: Operand) -> list[Value]:
        zeros = [full(it.shape, grad.dtype, 0) for it in self.footprints]
        return [apply(self, grad, *zeros), *[apply(Read(it), grad) for it in self.footprints]]
