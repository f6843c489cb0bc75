"""How a batched product is cut into the tiles of shaders/tile.wgsl.

An element's chain of multiply-adds is never split, so threads share out only the elements. A large
product gives each thread 4 x 4 of them. A small or skinny one gives each thread one, and takes many
k at a step.
"""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from graph.engines.gpu.lowering import ceil_div, power_of_two
from graph.engines.tensor import Shape, Tensor
from graph.engines.wgpu.launches.programs import axes
from graph.engines.wgpu.lowering import MAX_STEPS, Lowering

MAX_INNER = MAX_STEPS
"""The longest chain of one grid. Each k takes a thread less than one step."""
_LEAST_SIDE = {4: 32, 1: 8}  # smaller tiles read too little at once, or reuse it too little


class Tiling(NamedTuple):
    micro: int
    """A thread has `micro` x `micro` results."""
    rows: int
    columns: int
    packed: int = 1
    """How many matrices a workgroup has. Each gets an equal share of its threads."""

    @property
    def side(self) -> int:
        return max(self.rows, self.columns)

    @property
    def threads(self) -> int:
        """How many one tile needs: for its sums, and to copy 8 k of each line in a step."""
        sums = (self.rows // self.micro) * (self.columns // self.micro)
        return max(sums, 2 * self.side)

    def groups(self, shape: Shape) -> int:
        *batch, m, n = shape
        tiles = ceil_div(m, self.rows) * ceil_div(n, self.columns)
        return ceil_div(prod(batch), self.packed) * tiles

    def halved(self) -> Tiling:
        if self.rows >= self.columns:
            return self._replace(rows=self.rows // 2)
        return self._replace(columns=self.columns // 2)


def _fitted(to: Lowering, shape: Shape, micro: int) -> Tiling:
    """The largest tile that leaves no core idle."""
    it = Tiling(micro, *[max(power_of_two(n), micro) for n in shape[-2:]])
    # With one result a thread, memory sets the pace, so a step reads 128 bytes of each line.
    longest = to.group_size // (8 if micro == 1 else 2)
    while it.threads > to.group_size or it.side > longest:
        it = it.halved()
    while it.groups(shape) < 2 * to.cores and it.side > _LEAST_SIDE[micro]:
        it = it.halved()
    # Sharing a workgroup shortens the steps along k, so it is only for matrices of one tile.
    most_packed = to.group_size // it.threads if it.groups(shape[-2:]) == 1 else 1
    while it.packed < most_packed and it.groups(shape) >= 8 * to.cores:
        it = it._replace(packed=2 * it.packed)
    return it


def tiling(to: Lowering, shape: Shape) -> Tiling:
    """The tiling for a result of this shape."""
    large = _fitted(to, shape, 4)
    if min(shape[-2:]) > 8 and large.groups(shape) >= to.cores:
        return large
    return _fitted(to, shape, 1)


def add_tiles(
    to: Lowering,
    function: str,
    result: Shape,
    a: Tensor,
    b: Tensor,
    start: Tensor | None,
    **arguments: Any,
) -> None:
    """A grid over the tiles of a @ b, whose chains begin from `start`."""
    it = tiling(to, result)
    tile_threads = to.group_size // it.packed
    to.groups(
        function,
        it.groups(result),
        a=a,
        a_strides=axes(a.strides),
        b=b,
        b_strides=axes(b.strides),
        start=start,
        start_strides=axes(start.strides if start else ()),
        inner=a.shape[-1],
        matrices=prod(result[:-2]),
        tiles=(ceil_div(result[-1], it.columns), ceil_div(result[-2], it.rows)),
        tile=(it.columns // it.micro, it.rows // it.micro),
        packed=it.packed,
        tile_threads=tile_threads,
        quads=tile_threads // it.side,  # of k in a step: one for each thread to copy
        MICRO=it.micro,
        **arguments,
    )
