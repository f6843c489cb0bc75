"""Cuts a launch into pieces, one for each tile of the rows of a buffer that it touches."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from graph.compile.ir import Buffer, is_elementwise, is_kernel
from graph.compile.passes.axes import CONTINUED_BY, SUMMED, Names, axis_names, broadcast_names
from graph.compile.record.tracer import planned
from graph.core.context import copy_program
from graph.engines.base import Engine
from graph.engines.dtypes import widened
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor

Box = Mapping[Any, range]
"""A range of indices for some axes, by their names."""


class Cuts(NamedTuple):
    """How a buffer falls into tiles. Both count its elements."""

    pitch: int
    """From one row to the next."""
    starts: Sequence[int]
    """Of each tile but the first."""


@dataclass(frozen=True)
class Piecewise:
    """Python that reads one tensor and returns none, and may be shown it a piece at a time, in
    any order among other calls. `function` gets the piece, and what cuts a view like it."""

    function: Callable[[Engine, Tensor, Callable[[Tensor], Tensor]], None]
    box: Box = field(default_factory=dict)

    def __call__(self, engine: Engine, t: Tensor) -> list[Tensor]:
        self.function(engine, t, partial(_narrowed, names=broadcast_names(t.ndim), box=self.box))
        return []


def has_pieces(it: Launch) -> bool:
    return is_kernel(it) or isinstance(it.function, Piecewise)


class Split:
    """A launch's rows are the indices of the axes that step from row to row in one of its operands.
    They are numbered in the order of that operand's memory, and each tile has a range of them."""

    def __init__(self, it: Launch, buffer: Buffer, cuts: Cuts) -> None:
        self.launch = it = _with_merged_rows(it) if is_elementwise(it) else it
        self.operands = [*zip((*it.outs, *it.ins), _names(it))]
        t, names = next(pair for pair in self.operands if pair[0] and pair[0].buffer is buffer)
        axes = [i for i, n in enumerate(t.shape) if n > 1 and t.strides[i] >= cuts.pitch]
        axes.sort(key=lambda i: -t.strides[i])
        self._sizes = {names[i]: t.shape[i] for i in axes}
        self._rows = range(prod(self._sizes.values()))
        row_start = partial(self._address, t, names)
        firsts = [bisect_left(self._rows, start, key=row_start) for start in cuts.starts]
        self._bounds = [0, *firsts, len(self._rows)]

    @property
    def sums_rows(self) -> bool:
        return SUMMED in self._sizes

    @property
    def is_possible(self) -> bool:
        it = self.launch
        if self.sums_rows:
            return len(self._sizes) == 1 and it.outs[0].ndim == 2 and it.params[0] is None
        outs = self.operands[: len(it.outs)]
        return None not in self._sizes and all(
            not t or self.has_rows(t, names) for t, names in outs
        )

    def has_rows(self, t: Tensor, names: Names) -> bool:
        sizes = {name: n for name, n, stride in zip(names, t.shape, t.strides) if stride}
        return all(sizes.get(name) == n for name, n in self._sizes.items())

    def row_length(self, t: Tensor) -> int:
        """Of an operand that has the rows, without what it repeats by broadcasting."""
        return prod(n for n, stride in zip(t.shape, t.strides) if stride) // len(self._rows)

    def cuts_of(self, t: Tensor, names: Names) -> Cuts:
        """For the buffer under another operand that has the rows."""
        steps = [step for name, step in zip(names, t.strides) if name in self._sizes]
        pitch = max(min(steps, default=t.size), 1)
        starts = [self._address(t, names, row) for row in self._bounds[1:-1]]
        return Cuts(pitch, [start - start % pitch for start in starts])

    def pieces(self) -> list[list[Launch]]:
        """Its launches in each tile. They still touch the whole buffers."""
        boxes = [_boxes([*self._sizes.items()], *rows) for rows in pairwise(self._bounds)]
        tiles = [[self._piece(box) for box in own] for own in boxes]
        if self.sums_rows:
            _continue_sums(self.launch, [tile for tile in tiles if tile])
        return tiles

    def _address(self, t: Tensor, names: Names, row: int) -> int:
        """Where a row starts. The one after the last starts past the end of the buffer."""
        if row == len(self._rows):
            return t.buffer.nbytes
        address, strides = t.offset, dict(zip(names, t.strides))
        for name, n in reversed(self._sizes.items()):
            row, index = divmod(row, n)
            address += index * strides[name]
        return address

    def _piece(self, box: Box) -> Launch:
        it, views = self.launch, [t and _narrowed(t, names, box) for t, names in self.operands]
        piece = it.with_operands((*views[: len(it.outs)],), (*views[len(it.outs) :],))
        if isinstance(it.function, Piecewise):
            piece.function = replace(it.function, box=box)
        return piece


def _names(it: Launch) -> list[Names]:
    if is_kernel(it):
        return axis_names(it.kernel, it.outs, it.ins)
    return [broadcast_names(it.ins[0].ndim)]


def _with_merged_rows(it: Launch) -> Launch:
    """With one axis of rows where it can be, so that a tile is one piece, which may fuse."""
    shape = it.outs[0].shape
    merged = (prod(shape[:-1]), *shape[-1:])
    outs, ins = ([t.broadcast(shape).view(merged) for t in own] for own in (it.outs, it.ins))
    return it.with_operands(outs, ins) if all((*outs, *ins)) else it


def _boxes(axes: list[tuple[Any, int]], start: int, stop: int) -> Iterator[Box]:
    """Covers a range of the rows, in order."""
    if not axes:
        yield from [{}] * (start < stop)
        return
    (name, _), *rest = axes
    inner = prod(n for _, n in rest)
    while start < stop:
        index, first = divmod(start, inner)
        count = 1 if first else max((stop - start) // inner, 1)
        for box in _boxes(rest, first, min(inner, stop - index * inner)):
            yield {name: range(index, index + count), **box}
        start = (index + count) * inner


def _narrowed(t: Tensor, names: Names, box: Box) -> Tensor:
    for axis, name in enumerate(names):
        if name in box and t.shape[axis] > 1:
            t = t.narrow(axis, box[name].start, len(box[name]))
    return t


def _continue_sums(product: Launch, tiles: list[list[Launch]]) -> None:
    """Has each piece after the first continue the sums. A narrow result rounds once, at the end."""
    (out,) = product.outs
    wide = widened(out.dtype)
    sums = out if out.dtype == wide else planned(out.shape, wide, out.buffer.label)
    for at, (piece,) in enumerate(tiles):
        piece.outs = (sums,)
        if at:
            piece.kernel, piece.params = CONTINUED_BY[product.kernel], ()
    if sums is not out:
        params = (copy_program(wide),)
        tiles[-1].append(replace(product, kernel="map", ins=(sums,), params=params))
