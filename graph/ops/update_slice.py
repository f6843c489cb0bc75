"""Replaces a slice whose start is known only at run time, as in a key-value cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.expansion import Operand, full
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.registry import Sample, register
from graph.core.updates import PartialUpdate
from graph.core.value import Value
from graph.engines.dtypes import BOOL, INT64, is_float, promote
from graph.engines.errors import BadIndexError, GraphError
from graph.engines.program import single
from graph.engines.tensor import Spec, Tensor
from graph.ops.arguments import check_int
from graph.ops.common import axis_of, three_axes
from graph.ops.gather import take_along_axis
from graph.ops.slicing import arange

__all__ = ["update_slice"]


def _spread(indices: Tensor, over: Tensor) -> Tensor:
    """The same indices for each line of a tensor (outer, n, inner) along its middle axis."""
    column = Tensor(indices.buffer, indices.offset, (indices.size, 1), (1, 0), INT64)
    return column.broadcast((over.shape[0], indices.size, over.shape[2]))


def _gather(ctx: Context, out: Tensor, x: Tensor, indices: Tensor) -> None:
    ctx.launch("gather", (out,), (_spread(indices, x), x), ())


def _scatter(ctx: Context, out: Tensor, indices: Tensor, values: Tensor) -> None:
    ctx.launch("scatter", (out,), (_spread(indices, out), values), (False,))


class UpdateSlice(PartialUpdate):
    name = "update_slice"
    numbers, tensors = True, (0, 1)
    narrow = True

    def __init__(self, axis: int) -> None:
        self.axis = check_int(axis, "update_slice: axis")

    def in_place(self) -> Op:
        return _InPlace(self.axis)

    def deferred(self) -> Op:
        return _Deferred(self.axis)

    def has_gradient(self, position: int) -> bool:
        return position < 2

    def infer(self, x: Tensor, update: Tensor, start: Any) -> Spec:
        axis = axis_of(self.axis, x.shape)
        others = [shape[:axis] + shape[axis + 1 :] for shape in (x.shape, update.shape)]
        if update.ndim != x.ndim or others[0] != others[1] or update.shape[axis] > x.shape[axis]:
            raise GraphError(
                f"an update of shape {update.shape} does not fit x {x.shape}: it must have the "
                f"same sizes, but for axis {self.axis}, where it may be shorter"
            )
        if not is_float(x.dtype) and promote(x.dtype, update.dtype) != x.dtype:
            raise GraphError(f"x is {x.dtype}, and cannot hold an update that is {update.dtype}")
        if not isinstance(start, Tensor):
            limit = x.shape[axis] - update.shape[axis] + 1
            if not 0 <= check_int(start, "start") < limit:
                raise BadIndexError("start", start, limit)
        elif start.dtype != INT64 or start.size != 1:
            raise GraphError(f"start must be one integer, not {start.dtype} of shape {start.shape}")
        return x.spec

    def forward(self, ctx: Context, x: Tensor, update: Tensor, start: Any) -> Tensor:
        indices = self._indices(ctx, start)
        out = ctx.copy(ctx.empty(x.shape, INT64 if x.dtype == BOOL else x.dtype), x)
        values = self._three_axes(ctx, ctx.cast(update, out.dtype))
        _scatter(ctx, self._three_axes(ctx, out), indices, values)
        return ctx.cast(out, x.dtype)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (indices,), shape = ctx.saved, ctx.inputs[1].shape
        dx = dupdate = None
        if not is_float(ctx.spec.dtype):
            return dx, dupdate
        if ctx.needs[0]:
            dx = ctx.copy(ctx.empty(*grad.spec), grad)
            zeros = self._three_axes(ctx, ctx.full((), grad.dtype, 0).broadcast(shape))
            _scatter(ctx, self._three_axes(ctx, dx), indices, zeros)
        if ctx.needs[1]:
            dupdate = ctx.empty(shape, grad.dtype)
            _gather(ctx, self._three_axes(ctx, dupdate), self._three_axes(ctx, grad), indices)
        return dx, dupdate

    def vjp(
        self, ctx: Context, grad: Operand, x: Operand, update: Operand, start: Any
    ) -> tuple[Value, Value]:
        axis = axis_of(self.axis, x.shape)
        first = start.reshape(()) if isinstance(start, Operand) else start
        along = [n if i == axis else 1 for i, n in enumerate(update.shape)]
        indices = (first + arange(update.shape[axis])).reshape(along)
        return (
            update_slice(grad, full(update.shape, grad.dtype, 0), start, axis),
            take_along_axis(grad, indices, axis),
        )

    def _three_axes(self, ctx: Context, t: Tensor) -> Tensor:
        return three_axes(ctx, t, self.axis % t.ndim)

    def _indices(self, ctx: Context, start: Any) -> Tensor:
        """The indices of the slice, which it also saves. It refuses a start out of range."""
        size, length = (spec.shape[self.axis] for spec in ctx.inputs[:2])
        indices = ctx.empty((length,), INT64)
        if isinstance(start, Tensor):
            # A scatter checks its indices on the device, with no wait for the host. So `start` is
            # checked by a scatter into a dummy, which has one element for each valid start.
            start = ctx.reshape(start, (1,))
            dummy = ctx.empty((), INT64).broadcast((1, size - length + 1, 1))
            _scatter(ctx, dummy, start, start.broadcast((1, 1, 1)))
            offsets = ctx.empty((length,), INT64)
            ctx.launch("arange", (offsets,), (), (0, 1))
            ctx.map("add", indices, offsets, start)
        else:
            ctx.launch("arange", (indices,), (), (start, 1))
        ctx.save(indices)
        return indices


class _InPlace(UpdateSlice):
    """Writes into x at once, and keeps the old rows in a journal in case the pass fails."""

    def forward(self, ctx: Context, x: Tensor, update: Tensor, start: Any) -> Tensor:
        indices = self._indices(ctx, start)
        if ctx.rerun or not update.size:
            return x
        state, values = self._three_axes(ctx, x), self._three_axes(ctx, ctx.cast(update, x.dtype))
        journal = ctx.journal(state)
        _gather(ctx, journal.rows(indices.size), state, indices)
        ctx.copy(journal.start, ctx.reshape(indices.narrow(0, 0, 1), ()))
        ctx.copy(journal.length, indices.size)
        _scatter(ctx, state, indices, values)
        ctx.defer("map", (journal.length,), (), (single(None, INT64, (0,)),))
        return x


class _Deferred(UpdateSlice):
    """Writes into x when the pass commits. It serves where nothing reads the result."""

    def forward(self, ctx: Context, x: Tensor, update: Tensor, start: Any) -> Tensor:
        indices, state = self._indices(ctx, start), self._three_axes(ctx, x)
        # It is a copy, since `update` may view state that the commit changes first.
        values = self._three_axes(ctx, ctx.copy(ctx.empty(update.shape, x.dtype), update))
        ctx.defer("scatter", (state,), (_spread(indices, state), values), (False,))
        return x


def _samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 9, 5)), rng.normal(size=(3, 2, 5)), np.array(4), 1)
    yield Sample(rng.normal(size=(4, 7)), rng.normal(size=(4, 3)), np.array(4), axis=-1)
    yield Sample(rng.normal(size=(3, 5)), rng.normal(size=(3, 5)), np.array(0), 1)
    yield Sample(rng.normal(size=(3, 5)), rng.normal(size=(3, 1)), 2, 1)
    yield Sample(rng.normal(size=(3, 5)), np.zeros((3, 0)), np.array(5), 1)
    yield Sample(np.zeros((0, 5)), np.zeros((0, 2)), np.array(1), 1)
    yield Sample(rng.normal(size=(3, 5)), rng.integers(-9, 9, (3, 2)), np.array(1), 1)
    yield Sample(*(rng.integers(-(2**62), 2**62, (3, n)) for n in (5, 2)), np.array(3), 1)
    yield Sample(rng.random((3, 5)) < 0.5, rng.random((3, 2)) < 0.5, np.array(1), 1)


def _twin(torch: Any, x: Any, update: Any, start: Any, axis: int = 0) -> Any:
    stop = int(start) + update.shape[axis]
    return x.slice_scatter(update.to(x.dtype), axis, int(start), stop)


@register(_samples, _twin)
def update_slice(x: Any, update: Any, start: Any, axis: int = 0) -> Value:
    """`x` with `update` in place of its slice from `start` along an axis. `start` is an integer or
    a value that holds one, and the slice must lie within `x`.

    If the result is the entry of `x` in `updates`, only the slice is written, and `x` is not copied
    unless it holds bools, or the pass reads both its old value and its new one."""
    return apply(UpdateSlice(axis), x, update, start)
