"""What a launch of the kernel table becomes on a wgpu device: grids, their arguments, and scratch.

A grid's arguments are keywords, and its WGSL knows each by that name:

- A Tensor `x` gives `load_x(i)` and `store_x(i, value)`, where i counts elements from its first,
  and may be negative. Their values are f32 (for bfloat16 too), F64, I64 or bool, and that type is
  `Type_x`. `has_x` is false if None was given, and then they do nothing.
- A number is a field of `args`: an int is an i32, a float an f32, and NumPy's int64 and float64
  are an I64 and an F64. A tuple of up to four ints is a vec4i, and a longer one is an `Axes`.
- `args.fault` is what it writes to the status word if it meets a bad index.
- A keyword in capitals is a macro, and its text takes its place in the source. Each value makes
  another pipeline, so sizes are not macros.

lavapipe silently ends the loops of a thread after 65,535 iterations in all, and a GPU's watchdog
ends a long dispatch. So no thread may take more than `MAX_STEPS`: longer work takes more grids.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from arena.devices.wgpu.adapter import Limits
from graph.engines.errors import GraphError
from graph.engines.gpu.lowering import ScratchUser, ceil_div
from graph.engines.tensor import Shape, Tensor

MAX_STEPS = 1 << 15
MAX_INDEX = 2**31 - 1


class Grid(NamedTuple):
    function: str
    groups: int
    threads: int | None
    """How many threads have work, or None if the function is called by whole workgroups."""
    arguments: dict[str, Any]


Bundle = list[Grid]


class Lowering(ScratchUser):
    """Collects the grids of one launch, from shapes and strides alone."""

    def __init__(self, limits: Limits) -> None:
        self.group_size = limits.threads
        """`THREADS` in WGSL: 64, 128 or 256. A workgroup may share 64 bytes for each thread."""
        self.cores, self.page_bytes = limits.cores, limits.buffer_bytes
        self.grids: list[Grid | Bundle] = []

    @contextmanager
    def bundle(self) -> Iterator[None]:
        """The grids that are added inside must not depend on one another. Those with the same
        function, macros and dtypes then share dispatches, hundreds to each. To WGSL their `args`
        and `group` are not uniform, so no barrier may depend on those."""
        start = len(self.grids)
        yield
        self.grids[start:] = [cast(Bundle, self.grids[start:])]

    def scratch(self, shape: Shape, dtype: np.dtype) -> Tensor:
        fitted(prod(shape))
        return super().scratch(shape, dtype)

    def threads(self, function: str, count: int, /, **arguments: Any) -> None:
        """Calls `fn function(thread: i32)` for each number below `count`."""
        if fitted(count):
            self.grids.append(Grid(function, ceil_div(count, self.group_size), count, arguments))

    def groups(self, function: str, count: int, /, **arguments: Any) -> None:
        """Calls `fn function(group: i32, lane: i32)` in each thread of `count` workgroups. It may
        use barriers, and workgroup memory, which wgpu does not clear."""
        if fitted(count):
            self.grids.append(Grid(function, count, None, arguments))


def fitted(n: int) -> int:
    """A size, stride or count, if an i32 holds it."""
    if abs(n) > MAX_INDEX:
        raise GraphError(
            f"it needs an index of {abs(n):,}, and those of the wgpu engine end at 2**31 - 1: "
            "split the tensor, or use another engine"
        )
    return n


def strided(**tensors: Tensor | None) -> dict[str, Any]:
    """The arguments `x` and `x_strides` for each tensor, of at most four axes."""
    strides = {f"{name}_strides": () if t is None else t.strides for name, t in tensors.items()}
    return tensors | strides
