"""The grids of a launch before it has addresses. Launches that differ only in those share them,
which spares an uncompiled call most of its time on the host."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from arena.devices.wgpu.adapter import Limits
from graph.engines.dtypes import INT64
from graph.engines.launch import Launch
from graph.engines.memory import extent
from graph.engines.tensor import Shape, Tensor
from graph.engines.wgpu.arguments import Packed
from graph.engines.wgpu.launches import LOWERINGS
from graph.engines.wgpu.lowering import Grid, Lowering, fitted

STATUS = -1
"""The buffer of the status word. That of an operand is its position among the outs and ins."""
_Layout = tuple[Shape, Shape, np.dtype] | None


class Template(NamedTuple):
    grids: list[Packed | list[Packed]]
    """A list is a bundle."""
    scratch_bytes: int


def template_of(launch: Launch, limits: Limits) -> Template:
    layouts = tuple([t and (t.shape, t.strides, t.dtype) for t in (*launch.outs, *launch.ins)])
    params = tuple(launch.params)
    # 0.0 and -0.0 are one key to a cache, as are 1 and 1.0.
    floats = tuple([repr(it) for it in params if isinstance(it, float)])
    return lowered(limits, launch.kernel, len(launch.outs), layouts, params, floats)


@lru_cache(maxsize=4096)
def lowered(
    limits: Limits,
    kernel: str,
    outs: int,
    layouts: tuple[_Layout, ...],
    params: tuple[Any, ...],
    floats: tuple[str, ...],
) -> Template:
    tensors = [it and Tensor(position, 0, *it) for position, it in enumerate(layouts)]
    for t in filter(None, tensors):
        start, stop = extent(t)
        fitted(max(t.size, (stop - start) // t.dtype.itemsize))
    to, status = Lowering(limits), Tensor(STATUS, 0, (3,), (1,), INT64)
    LOWERINGS[kernel](to, tensors[:outs], tensors[outs:], params)

    def packed(grid: Grid) -> Packed:
        return Packed(grid._replace(arguments={"status": status, **grid.arguments}), limits.threads)

    grids = [packed(it) if isinstance(it, Grid) else [*map(packed, it)] for it in to.grids]
    return Template(grids, to.scratch_bytes)
