"""Basic slicing, and ranges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from graph.core.context import Context
from graph.core.expansion import Operand
from graph.core.gradients import ViewGradient
from graph.core.leaves import apply
from graph.core.op import Op, result_type
from graph.core.registry import Sample, register
from graph.core.value import Size, Value
from graph.engines.dtypes import FLOAT64, INT64, is_float
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import check_dtype
from graph.ops.view import Sized

__all__ = ["arange"]

# For each axis of the operand or of the result: a range to keep, an index to take, or a new axis.
Cuts = list[range | int | None]


def _cut(cuts: Cuts, x: Tensor) -> Tensor:
    offset, shape, strides = x.offset, [], []
    old = iter(x.strides)
    for cut in cuts:
        stride = 0 if cut is None else next(old)
        if isinstance(cut, int):
            offset += cut * stride
        else:
            kept = range(1) if cut is None else cut
            offset += kept.start * stride
            shape.append(len(kept))
            strides.append(stride * kept.step if len(kept) > 1 else stride)
    offset = x.offset if 0 in shape else offset
    return Tensor(x.buffer, offset, tuple(shape), tuple(strides), x.dtype)


def _span(cuts: Cuts, shape: Shape) -> tuple[int, int, int] | None:
    """(axis, start, stop), if the cuts narrow just one axis, to consecutive elements."""
    ranges = [range(c, c + 1) if isinstance(c, int) else c for c in cuts if c is not None]
    narrowed = [(axis, r) for axis, r in enumerate(ranges) if len(r) != shape[axis]]
    if len(narrowed) != 1 or narrowed[0][1].step != 1:
        return None
    axis, kept = narrowed[0]
    return axis, kept.start, kept.start + len(kept)


class Slice(Sized):
    """Symbolic sizes in the index arrive as operands, in the order that they stand there."""

    name = "slice"

    def __init__(self, index: tuple[Any, ...]) -> None:
        self.index = index

    def cuts(self, shape: Shape, sizes: Sequence[int]) -> Cuts:
        """Subclasses that find their index from the shape replace this."""
        symbolic = iter(sizes)

        def known(part: Any) -> Any:
            return next(symbolic) if part is Size else part

        spare = len(shape) - sum(part is not None and part is not ... for part in self.index)
        if spare < 0:
            raise GraphError(f"{len(shape) - spare} indices are too many for shape {shape}")
        cuts: Cuts = []
        lengths = iter(shape)
        for part in self.index if ... in self.index else (*self.index, ...):
            if part is None:
                cuts.append(None)
            elif part is ...:
                cuts += [range(next(lengths)) for _ in range(spare)]
            elif isinstance(part, slice):
                start, stop, step = known(part.start), known(part.stop), known(part.step)
                if step == 0:
                    raise GraphError("a slice's step cannot be zero")
                cuts.append(range(next(lengths))[start:stop:step])
            else:
                at, length = known(part), next(lengths)
                if not -length <= at < length:
                    raise GraphError(f"index {at} is out of range for size {length}, in {shape}")
                cuts.append(at % length)
        return cuts

    def infer(self, *operands: Any) -> Spec:
        x, sizes = operands[0], self.sizes(operands)
        return _cut(self.cuts(x.shape, sizes), x).spec

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        cuts = self.cuts(operands[0].shape, operands[1:])
        ctx.save(cuts)
        return _cut(cuts, operands[0])

    def backward(self, ctx: Context, grad: Tensor) -> tuple[ViewGradient]:
        (cuts,), spec = ctx.saved, ctx.inputs[0]
        return (ViewGradient(spec, grad, partial(_cut, cuts), _span(cuts, spec.shape)),)

    def vjp(self, ctx: Context, grad: Operand, *operands: Any) -> tuple[Value]:
        shape = operands[0].shape
        return (apply(_Unslice(self.cuts(shape, operands[1:]), shape), grad),)


class _FixedSlice(Slice):
    def __init__(self, cuts: Cuts) -> None:
        self._cuts = cuts

    def cuts(self, shape: Shape, sizes: Sequence[int]) -> Cuts:
        return self._cuts


class _Unslice(Op):
    """Zeros of a shape, with the operand in one slice of them: the gradient of that slice.
    It appears only inside gradient rules, so it has no `backward`."""

    name = "unslice"
    narrow = True

    def __init__(self, cuts: Cuts, shape: Shape) -> None:
        self.cuts, self.shape = cuts, shape

    def infer(self, x: Tensor) -> Spec:
        return Spec(self.shape, x.dtype)

    def forward(self, ctx: Context, x: Tensor) -> Tensor:
        out = ctx.full(self.shape, x.dtype, 0)
        ctx.copy(_cut(self.cuts, out), x)
        return out

    def vjp(self, ctx: Context, grad: Operand, x: Operand) -> tuple[Value]:
        return (apply(_FixedSlice(self.cuts), grad),)


def sliced(x: Any, index: Sequence[Any]) -> Value:
    """The view `x[*index]`, for integers, slices, `...` and None. Any integer may be symbolic."""
    sizes: list[Size] = []

    def template(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(template(part.start), template(part.stop), template(part.step))
        if isinstance(part, Size):
            sizes.append(part)
            return Size
        if part is None or part is ...:
            return part
        if isinstance(part, int | np.integer) and not isinstance(part, bool):
            return int(part)
        raise GraphError(f"slice: a slice takes whole numbers and sizes, not {type(part).__name__}")

    parts = tuple(map(template, index))
    if parts.count(...) > 1:
        raise GraphError("slice: an index may hold only one '...'")
    return apply(Slice(parts), x, *sizes)


class Arange(Op):
    """Whole numbers are counted exactly. Any other range is worked out in float64."""

    name = "arange"
    numbers = True
    differentiable = False

    def __init__(self, dtype: np.dtype | None) -> None:
        self.dtype = dtype

    def infer(self, *operands: Any) -> Spec:
        start, stop, step = operands
        if not all(isinstance(x, int | float) for x in operands):
            shape = next(x.shape for x in operands if isinstance(x, Tensor))
            raise GraphError(f"it takes numbers and sizes, not an array of shape {shape}")
        dtype = result_type(0, *operands) if self.dtype is None else self.dtype
        fault = f"cannot count from {start} to {stop} in {dtype} steps of {step}"
        if step == 0 or not all(map(math.isfinite, (*operands, (stop - start) / step))):
            raise GraphError(fault)
        whole = not start % 1 and not step % 1 and max(map(abs, operands)) < 2**63
        if not is_float(dtype) and (dtype != INT64 or not whole):
            raise GraphError(fault)
        exact = result_type(0, *operands) == INT64
        count = -((start - stop) // step) if exact else math.ceil((stop - start) / step)
        return Spec((max(0, count),), dtype)

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        (start, _, step), (shape, dtype) = operands, ctx.spec
        counted = ctx.empty(shape, INT64)
        if dtype == INT64:
            ctx.launch("arange", (counted,), (), (int(start), int(step)))
            return counted
        ctx.launch("arange", (counted,), (), (0, 1))
        offsets = ctx.map("multiply", ctx.empty(shape, FLOAT64), counted, step)
        return ctx.map("add", ctx.output(), offsets, start, dtype=FLOAT64)


# There is no float sample, since a harness sets the precision by casting a sample's arrays.
@register(
    lambda rng: [Sample(7), Sample(9, -2, -3), Sample(0)],
    lambda torch, *ends: torch.arange(*ends),
    mixes_rows="It takes no array.",
)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Value:
    """A range: by default int64, or float32 if any argument is a float. Any may be symbolic."""
    op = Arange(None if dtype is None else check_dtype(dtype, "arange"))
    return apply(op, *((0, start) if stop is None else (start, stop)), step)
