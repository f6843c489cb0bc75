"""Padding and rolling: results that are pieced together from runs of the operand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from graph.core.context import Context
from graph.core.definition import ByDefinition, Composite
from graph.core.expansion import Operand, full
from graph.core.leaves import apply
from graph.core.op import Op
from graph.core.registry import Sample, register
from graph.core.value import Value
from graph.engines.dtypes import is_float
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.ops.arguments import as_element, as_sizes, check_choice, check_int
from graph.ops.common import axis_of, unbroadcast
from graph.ops.concatenation import concatenate
from graph.ops.gather import take_along_axis
from graph.ops.samples import booleans, integers
from graph.ops.selection import clip, minimum
from graph.ops.slicing import arange
from graph.ops.view import Sized

__all__ = ["pad", "roll"]

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


class _Run(NamedTuple):
    """A stretch of one axis of the result. It holds the operand's elements from `start` on, `step`
    apart, or else the number `fill`."""

    length: int
    start: int = 0
    step: int = 1  # or -1, or 0 to repeat one element
    fill: float | None = None


def _blocks(axes: Sequence[Sequence[_Run]], out: Tensor, x: Tensor) -> Iterator[tuple[Tensor, Any]]:
    """Cuts `out` into blocks by the runs of each axis, and pairs each block with its number or its
    view of `x`. A number covers the corners that it shares with earlier axes, as in NumPy."""
    if not axes:
        yield out, x
        return
    axis, offset = len(axes) - 1, 0
    for length, start, step, fill in axes[axis]:
        block = out.narrow(axis, offset, length)
        offset += length
        if block.size and fill is not None:
            yield block, fill
        elif block.size:
            source = x.narrow(axis, start, length if step else 1, step or 1)
            yield from _blocks(axes[:axis], block, source)


class _Pairs:
    """One (before, after) for each axis, in any of the forms that NumPy's `pad` takes."""

    def __init__(self, given: Any, what: str) -> None:
        self.what, self.given = what, given
        self.axes = list(given) if isinstance(given, Mapping) else None
        rows = as_sizes(given if self.axes is None else given.values(), f"pad: {what}")
        if self.axes is None and not any(map(_is_nested, rows)):
            rows = (rows,) if rows else ()
        self.numbers: list[Any] = []
        for row in rows:
            pair = as_sizes(row, f"pad: {what}")
            if len(pair) not in (1, 2) or any(map(_is_nested, pair)):
                raise GraphError(
                    f"pad: {what} is one number, one (before, after) for all axes, or one such "
                    f"pair for each axis, not {given!r}"
                )
            self.numbers += pair[0], pair[-1]

    def by_axis(self, shape: Shape, numbers: Sequence[Any]) -> list[tuple[Any, Any]]:
        pairs = list(zip(numbers[::2], numbers[1::2]))
        if self.axes is not None:
            named = {axis_of(axis, shape): pair for axis, pair in zip(self.axes, pairs)}
            if len(named) < len(pairs):
                raise GraphError(f"{self.what} names an axis of shape {shape} twice: {self.axes}")
            return [named.get(axis, (0, 0)) for axis in range(len(shape))]
        if len(pairs) not in (1, len(shape)):
            raise GraphError(
                f"{self.what} has {len(pairs)} pairs, but shape {shape} has {len(shape)} axes"
            )
        return pairs * len(shape) if len(pairs) == 1 else pairs


def _is_nested(item: Any) -> bool:
    return np.iterable(item) and not isinstance(item, str)


class Pad(Composite):
    """The operands after the first are the widths and then the constants. Any may be symbolic."""

    name = "pad"
    numbers, tensors = True, (0,)

    def __init__(self, widths: _Pairs, mode: str, constants: _Pairs) -> None:
        self.widths, self.mode, self.constants = widths, mode, constants

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def runs(self, x: Any, *numbers: Any) -> list[tuple[_Run, _Run, _Run]]:
        """For each axis: what comes before the operand, the operand, and what comes after."""
        count = len(self.widths.numbers)
        sizes = [check_int(n, "pad_width") for n in numbers[:count]]
        if min(sizes, default=0) < 0:
            raise GraphError(f"pad_width cannot be negative, as {min(sizes)} is: slice instead")
        fills = [as_element(n, x.dtype, "constant_values") for n in numbers[count:]]
        widths = self.widths.by_axis(x.shape, sizes)
        constants = self.constants.by_axis(x.shape, fills)
        axes = []
        for n, (before, after), (first, last) in zip(x.shape, widths, constants):
            if self.mode != "constant" and not n and before + after:
                raise GraphError(f"mode {self.mode!r} cannot extend an empty axis, in {x.shape}")
            low, high = {
                "constant": (_Run(before, fill=first), _Run(after, fill=last)),
                "edge": (_Run(before, 0, 0), _Run(after, n - 1, 0)),
                "reflect": (_Run(before, before, -1), _Run(after, n - 2, -1)),
                "symmetric": (_Run(before, before - 1, -1), _Run(after, n - 1, -1)),
                "wrap": (_Run(before, n - before), _Run(after)),
            }[self.mode]
            axes.append((low, _Run(n), high))
        return axes

    def infer(self, *operands: Any) -> Spec:
        shape = [sum(run.length for run in runs) for runs in self.runs(*operands)]
        return Spec(tuple(shape), operands[0].dtype)

    def implementation(self, ctx: Context) -> Op:
        """Padding that is wider than the operand is not one run of it, so the definition runs."""
        too_wide = self.mode not in ("constant", "edge") and any(
            max(low.length, high.length) > max(middle.length - (self.mode == "reflect"), 0)
            for low, middle, high in self.runs(*ctx.inputs)
        )
        return ByDefinition(self) if too_wide else self

    def define(self, ctx: Context, *operands: Any) -> Value:
        x = y = operands[0]
        shape = list(x.shape)
        for axis, (low, middle, high) in enumerate(self.runs(*operands)):
            n = middle.length
            if low.fill is not None and high.fill is not None:
                before = full((*shape[:axis], low.length, *shape[axis + 1 :]), x.dtype, low.fill)
                after = full((*shape[:axis], high.length, *shape[axis + 1 :]), x.dtype, high.fill)
                y = concatenate([before, y, after], axis) if low.length + high.length else y
            elif low.length + high.length:
                at = self._source_index(arange(-low.length, n + high.length), n)
                along = [-1 if other == axis else 1 for other in range(x.ndim)]
                y = take_along_axis(y, at.reshape(along), axis)
            shape[axis] += low.length + high.length
        return y

    def _source_index(self, places: Value, n: int) -> Value:
        """The index into an axis of `n` elements, for places in and around it."""
        if self.mode == "edge":
            return clip(places, 0, n - 1)
        if self.mode == "wrap":
            return places % n
        period, mirror = (2 * n - 2,) * 2 if self.mode == "reflect" else (2 * n, 2 * n - 1)
        places = places % max(period, 1)
        return minimum(places, mirror - places)

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        out = ctx.output()
        for block, source in _blocks(self.runs(*operands), out, operands[0]):
            ctx.copy(block, source)
        return out

    def backward(self, ctx: Context, grad: Tensor) -> list[Tensor | None]:
        spec, axes = ctx.inputs[0], self.runs(*ctx.inputs)
        if not is_float(spec.dtype):
            return [None]
        if self.mode == "constant":
            for axis, (low, middle, _) in enumerate(axes):
                grad = grad.narrow(axis, low.length, middle.length)
            return [grad]
        total = ctx.full(spec.shape, spec.dtype, 0)
        for block, source in _blocks(axes, grad, total):
            ctx.map("add", source, source, unbroadcast(ctx, block, source.shape))
        return [total]


def _pad_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 5)), ((0, 0), (2, 1)), constant_values=-1.5)
    yield Sample(rng.normal(size=(2, 3)), (1, 2), constant_values=((1, 2), (3, 4)))
    yield Sample(rng.normal(size=(2, 3, 4)), ((0, 0), (2, 1), (0, 3)), "reflect")
    yield Sample(rng.normal(size=(3, 2)), ((1, 0), (3, 2)), "edge")
    yield Sample(rng.normal(size=(3, 2)), 2, mode="symmetric")
    yield Sample(rng.normal(size=(2, 3)), ((1, 2), (3, 0)), "wrap")
    yield Sample(rng.normal(size=3), (7, 2), "reflect")
    yield Sample(rng.normal(size=(0, 3)), 1)
    yield Sample(integers(-9, 9)(rng, (5,)), 2, "edge")
    yield Sample(booleans(rng, (5,)), (0, 2), constant_values=True)


def _torch_pad(torch: Any, x: Any, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    """PyTorch has other arguments and fewer modes, so NumPy pads the elements' indices."""
    places = np.arange(1, x.numel() + 1).reshape(x.shape)
    places = torch.from_numpy(np.pad(places, pad_width, mode))  # type: ignore[call-overload]
    constants = torch.from_numpy(np.pad(np.zeros(x.shape), pad_width, **options)).to(x)
    return torch.where(places > 0, torch.cat([x.new_zeros(1), x.flatten()])[places], constants)


@register(_pad_samples, _torch_pad, tolerance="accumulating")
def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Value:
    """As NumPy's, in the modes "constant", "edge", "reflect", "symmetric" and "wrap".

    `pad_width` is one number, one (before, after) for all axes, a pair for each axis, or a dict of
    pairs by axis. Widths may be symbolic. `constant_values` has the same forms.
    """
    check_choice(mode, _MODES, "pad: mode")
    widths, constants = _Pairs(pad_width, "pad_width"), _Pairs(constant_values, "constant_values")
    if mode != "constant" and any(isinstance(n, Value) or n != 0 for n in constants.numbers):
        raise GraphError(f"pad: constant_values is for the mode 'constant', not {mode!r}")
    return apply(Pad(widths, mode, constants), x, *widths.numbers, *constants.numbers)


class Roll(Sized):
    """The operands after the first are the shifts, one for each of `axes`."""

    name = "roll"

    def __init__(self, axes: tuple[Any, ...] | None) -> None:
        self.axes = axes

    def layout(self, shape: Shape, shifts: Sequence[int]) -> tuple[Shape, list[list[_Run]]]:
        """The shape in which the operand is rolled, and the runs of its axes."""
        seen = (prod(shape),) if self.axes is None else shape
        totals = [0] * len(seen)
        for axis, shift in zip((0,) * len(shifts) if self.axes is None else self.axes, shifts):
            totals[axis_of(axis, seen)] += check_int(shift, "a shift")
        moved = [total % max(n, 1) for n, total in zip(seen, totals)]
        return seen, [[_Run(shift, n - shift), _Run(n - shift)] for n, shift in zip(seen, moved)]

    def infer(self, *operands: Any) -> Spec:
        self.layout(operands[0].shape, operands[1:])
        return operands[0].spec

    def forward(self, ctx: Context, *operands: Any) -> Tensor:
        x = operands[0]
        shape, axes = self.layout(x.shape, operands[1:])
        out = ctx.empty(shape, x.dtype)
        for block, source in _blocks(axes, out, ctx.reshape(x, shape)):
            ctx.copy(block, source)
        return ctx.reshape(out, x.shape)

    def backward(self, ctx: Context, grad: Tensor) -> tuple[Tensor]:
        return (self.forward(ctx, grad, *[-shift for shift in ctx.inputs[1:]]),)

    def vjp(self, ctx: Context, grad: Operand, *operands: Any) -> tuple[Value]:
        return (apply(self, grad, *[-shift for shift in operands[1:]]),)


def _roll_samples(rng: np.random.Generator) -> Iterator[Sample]:
    yield Sample(rng.normal(size=(3, 7)), 2, -1)
    yield Sample(rng.normal(size=(2, 3, 5)), (-1, 12), axis=(1, 2))
    yield Sample(rng.normal(size=(3, 5)), -4)
    yield Sample(rng.normal(size=(0, 3)), 1, 0)
    yield Sample(integers(-9, 9)(rng, (5,)), 5, 0)


@register(_roll_samples, lambda torch, x, shift, axis=(): torch.roll(x, shift, axis))
def roll(x: Any, shift: Any, axis: int | Sequence[int] | None = None) -> Value:
    """Moves elements `shift` places along `axis`, and those that fall off come round to the start.
    Both may be sequences. With no axis it rolls the flattened elements. Shifts may be symbolic."""
    shifts = as_sizes(shift, "roll: shift")
    axes = None if axis is None else as_sizes(axis, "roll: axis")
    if axes is not None and len(axes) != len(shifts):
        if 1 not in (len(axes), len(shifts)):
            raise GraphError(f"roll: shift {shift} and axis {axis} must have one length")
        shifts, axes = (
            (shifts * len(axes), axes) if len(shifts) == 1 else (shifts, axes * len(shifts))
        )
    return apply(Roll(axes), x, *shifts)
