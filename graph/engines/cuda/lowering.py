"""What a launch of the kernel table becomes on a GPU: grids, their arguments, and scratch."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from graph.engines import _kernels
from graph.engines.cuda.compiler import Module
from graph.engines.dtypes import DTYPE_TABLE, FLOAT32, FLOAT64, INT64, widened
from graph.engines.errors import GraphError
from graph.engines.gpu.lowering import SCRATCH, ScratchUser, ceil_div
from graph.engines.tensor import Shape, Tensor

CONSTANTS = dict(_kernels.CUDA_CONSTANTS)  # of csrc/kernels/shared/cuda_constants.h
WARP, THREADS = CONSTANTS["WARP"], CONSTANTS["THREADS"]
WARPS = THREADS // WARP
# For each dtype, the PK_REAL_BITS of the build that is asked for its kernels. The int64 kernels
# are the same in both builds.
_MODULE_BITS = {FLOAT32: 32, FLOAT64: 64, INT64: 64}
_INDEX, _DOUBLE = struct.Struct("q"), struct.Struct("d")


def misalignment(t: Tensor, alignment: int) -> int:
    """The bytes by which its first element misses an alignment of at most 16. Scratch and a plan's
    buffers may have no address yet, but will start at a multiple of that."""
    return (getattr(t.buffer, "ptr", 0) + t.offset * t.dtype.itemsize) % alignment


def view_of(t: Tensor) -> tuple[Any, ...]:
    """A tensor of at most three axes, as a View of view.cuh."""
    t = t.broadcast((1, 1, *t.shape)[-3:])
    return t, t.shape, t.strides


def floats_of(t: Tensor | None) -> tuple[Any, ...]:
    """An operand that may be narrow, as a pk_floats of floats.h."""
    return t, 0 if t is None else DTYPE_TABLE[t.dtype].id


class Grid(NamedTuple):
    """`arguments` follow the status word: a Tensor or None is a pointer, an int is an Index, a
    float is a double, and a tuple is a struct of these and of bytes."""

    module: Module
    kernel: str
    blocks: int
    threads: int
    arguments: tuple[Any, ...]


class Fault:
    """An argument that becomes the engine's number for the launch that is being checked."""


class Lowering(ScratchUser):
    """Collects the grids of one launch, from its operands' shapes, strides and alignments."""

    def __init__(self, multiprocessors: int) -> None:
        self.multiprocessors = multiprocessors
        self.grids: list[Grid] = []

    def blocks(
        self,
        name: str,
        dtype: np.dtype,
        count: int,
        *arguments: Any,
        threads: int = THREADS,
        form: str = "",
    ) -> None:
        """Adds a grid of `count` blocks. The name "norm.norm_grad", for example, stands for the
        function `norm_grad_kernel` of norm.cu."""
        if count >= 2**31:
            raise GraphError(f"it needs {count:,} blocks of threads, and a GPU takes under 2**31")
        if count:
            module, kernel = name.split(".")
            built = Module(module, _MODULE_BITS[widened(dtype)], form)
            self.grids.append(Grid(built, f"{kernel}_kernel", count, threads, arguments))

    def threads(
        self, name: str, dtype: np.dtype, count: int, *arguments: Any, form: str = ""
    ) -> None:
        """Adds a grid of at least `count` threads."""
        self.blocks(name, dtype, ceil_div(count, THREADS), *arguments, form=form)

    def rows(self, name: str, dtype: np.dtype, shape: Shape, *arguments: Any) -> None:
        """Adds a block for each row, with the warps that `each_in_row` gives work to."""
        warps = min(max(ceil_div(shape[1], CONSTANTS["ROW_SPAN"]), 1), WARPS)
        self.blocks(name, dtype, shape[0], *arguments, threads=warps * WARP)


def pack(arguments: Iterable[Any], scratch: int, fault: int) -> bytes:
    """Arguments as a kernel reads them, given the address of the scratch."""
    parts = []
    for it in arguments:  # an uncompiled call packs every launch, so the common kinds come first
        kind = type(it)
        if kind is bytes:
            parts.append(it)
        elif kind is int:
            parts.append(_INDEX.pack(it))
        elif isinstance(it, Tensor):
            start = scratch if it.buffer is SCRATCH else it.buffer.ptr
            parts.append(_INDEX.pack(start + it.offset * it.dtype.itemsize))
        elif isinstance(it, tuple):
            parts.append(pack(it, scratch, fault))
        elif isinstance(it, float):
            parts.append(_DOUBLE.pack(it))
        else:
            parts.append(_INDEX.pack(fault if it is Fault else it or 0))
    return b"".join(parts)
