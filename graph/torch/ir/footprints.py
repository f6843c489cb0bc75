"""Which elements of a tensor a view shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
import torch

from graph.core.context import Context
from graph.engines.tensor import Shape, Tensor, row_major
from graph.torch.errors import Unsupported
from graph.torch.ir.program import Var, View
from graph.torch.ir.schemas import aten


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
