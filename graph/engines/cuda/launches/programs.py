"""The kernels that run elementwise programs: map, and matmul with its epilogue.

The tuples here fill the structs of interpreter.cuh.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from math import prod
from typing import Any

from graph.engines.cuda.lowering import CONSTANTS, Lowering, ceil_div
from graph.engines.dtypes import DTYPE_TABLE, FLOAT32, INT64, widened
from graph.engines.program import MAX_INPUTS, MAX_OUTPUTS, Program
from graph.engines.tensor import MAX_RANK, Tensor

_AXES = struct.Struct(f"{MAX_RANK}q")
_NO_OPERAND = bytes(struct.calcsize("qq") + _AXES.size)


def _axes(numbers: Sequence[int]) -> bytes:
    return _AXES.pack(*reversed(numbers), *[0] * (MAX_RANK - len(numbers)))


def _operand(t: Tensor) -> tuple[Any, ...]:
    return t, DTYPE_TABLE[t.dtype].id, _axes(t.strides)


def _operands(tensors: Sequence[Tensor], room: int) -> tuple[Any, ...]:
    return *map(_operand, tensors), _NO_OPERAND * (room - len(tensors))


def _mapping(program: Program, outs: Sequence[Tensor], ins: Sequence[Tensor]) -> tuple[Any, ...]:
    shape = outs[0].shape
    operands = _operands(ins, MAX_INPUTS), _operands(outs, MAX_OUTPUTS)
    return program, len(shape), _axes(shape), *operands


def _merged(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same elements in the first tensor's memory order, under as few axes as all allow."""
    first = tensors[0]
    shape: list[int] = []
    kept: list[int] = []  # of each merged run of axes, the innermost
    for axis in sorted(range(first.ndim), key=lambda axis: -abs(first.strides[axis])):
        n = first.shape[axis]
        if n == 1:
            continue
        if kept and all(t.strides[kept[-1]] == n * t.strides[axis] for t in tensors):
            shape[-1], kept[-1] = shape[-1] * n, axis
        else:
            shape.append(n)
            kept.append(axis)
    return [
        Tensor(t.buffer, t.offset, (*shape,) or (1,), tuple(t.strides[a] for a in kept), t.dtype)
        for t in tensors
    ]


def map_(to: Lowering, outs: Sequence[Tensor], ins: Sequence[Tensor], program: Program) -> None:
    tensors = _merged([*outs, *[t.broadcast(outs[0].shape) for t in ins]])
    *rows, columns = tensors[0].shape
    threads = prod(rows) * ceil_div(columns, CONSTANTS["MAP_PACK"])
    mapping = _mapping(program, tensors[: len(outs)], tensors[len(outs) :])
    name = "map.map_integers" if program.dtype == INT64 else "map.map"
    to.threads(name, program.dtype, threads, mapping, threads)


def tiling(to: Lowering, batch: int, m: int, n: int, sizes: Sequence[int]) -> tuple[int, int]:
    """The largest size of tile that is mostly used and keeps every multiprocessor busy, and the
    number of tiles. No result depends on the choice."""
    for size in sizes:
        tiles = batch * ceil_div(m, size) * ceil_div(n, size)
        if tiles >= to.multiprocessors and 2 * min(m, n) > size:
            break
    return size, tiles


def matmul(
    to: Lowering,
    outs: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    extras: Sequence[Tensor],
    program: Program | None,
    accumulates: bool = False,
) -> None:
    *batch, m, n = shape = outs[0].shape
    k, dtype = a.shape[-1], widened(a.dtype)
    # An epilogue reads the product before it is rounded.
    product = to.scratch(shape, dtype) if program and outs[0].dtype != dtype else outs[0]
    if program is None:
        program = Program(dtype, 1, (), (), ())
    mapping = _mapping(program, outs, [product, *[t.broadcast(shape) for t in extras]])
    factors = _operand(a.broadcast((*batch, m, k))), _operand(b.broadcast((*batch, k, n)))
    # In float64, 8 x 8 results would take a thread's every register.
    size, tiles = tiling(to, prod(batch), m, n, (128, 64, 32) if dtype == FLOAT32 else (64, 32))
    to.blocks("matmul.matmul", dtype, tiles, mapping, *factors, k, size, int(accumulates))


def matmul_accumulate(to: Lowering, c: Tensor, a: Tensor, b: Tensor) -> None:
    matmul(to, [c], a, b, (), None, accumulates=True)


LOWERINGS = [map_, matmul, matmul_accumulate]
