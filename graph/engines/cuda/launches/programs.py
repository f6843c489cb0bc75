"""The map kernel, and the arguments of any kernel that runs an elementwise program.

The tuples here fill the structs of elementwise.cuh.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from graph.engines.cuda.forms import access, macros, program_form
from graph.engines.cuda.lowering import CONSTANTS, Lowering, ceil_div
from graph.engines.program import MAX_CONSTANTS, MAX_INPUTS, MAX_OUTPUTS, Program
from graph.engines.tensor import MAX_RANK, Shape, Tensor

_RUN = CONSTANTS["MAP_PACK"]
_STRIDES, _GRID_AXIS = struct.Struct(f"{MAX_RANK}q"), struct.Struct("qQq")
_NO_OPERAND = bytes(struct.calcsize("q") + _STRIDES.size)


@lru_cache(maxsize=1024)
def _strides(strides: Shape) -> bytes:
    return _STRIDES.pack(*reversed(strides), *[0] * (MAX_RANK - len(strides)))


def operand(t: Tensor) -> tuple[Tensor, bytes]:
    return t, _strides(t.strides)


def _operands(tensors: Sequence[Tensor], room: int) -> list[Any]:
    return [part for t in tensors for part in operand(t)] + [_NO_OPERAND * (room - len(tensors))]


def reciprocal(n: int) -> tuple[int, int]:
    """A multiplier of 64 bits and a shift, with which `x // n` is `x * multiplier >> 63 + shift`
    for any x below 2**63. The method is Granlund and Montgomery's."""
    shift = (n - 1).bit_length()
    return (1 << 63 + shift) // n + 1, shift


@lru_cache(maxsize=1024)
def _axes(grid: Shape) -> bytes:
    axes = b"".join(_GRID_AXIS.pack(n, *reciprocal(n)) for n in reversed(grid))
    return axes.ljust(MAX_RANK * _GRID_AXIS.size, b"\0")


@lru_cache(maxsize=1024)
def _constants(program: Program) -> bytes:
    values = np.zeros(MAX_CONSTANTS, program.dtype)
    with np.errstate(all="ignore"):  # one that is out of range rounds as it does in C
        values[: len(program.constants)] = program.constants
    return values.tobytes()


def mapping(
    program: Program, grid: Shape, outs: Sequence[Tensor], ins: Sequence[Tensor]
) -> tuple[Any, ...]:
    """`grid` has the number of threads or of blocks along each axis of the operands."""
    operands = _operands(ins, MAX_INPUTS) + _operands(outs, MAX_OUTPUTS)
    return _constants(program), _axes(grid), *operands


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
    if not kept:  # one element, in the form that any number of contiguous ones have
        return [Tensor(t.buffer, t.offset, (1,), (1,), t.dtype) for t in tensors]
    return [
        Tensor(t.buffer, t.offset, (*shape,), tuple(t.strides[a] for a in kept), t.dtype)
        for t in tensors
    ]


def map_(to: Lowering, outs: Sequence[Tensor], ins: Sequence[Tensor], program: Program) -> None:
    if not outs[0].size:
        return
    tensors = _merged([*outs, *[t.broadcast(outs[0].shape) for t in ins]])
    *rows, columns = tensors[0].shape
    grid, first_input = (*rows, ceil_div(columns, _RUN)), len(outs)
    wide = access(tensors[0], _RUN, True).wide
    accesses = tuple([access(t, _RUN, wide) for t in tensors])
    form = program_form(program, len(grid), accesses[:first_input], accesses[first_input:])
    form += macros(SPREAD=not wide)
    threads, operands = prod(grid), (tensors[:first_input], tensors[first_input:])
    arguments = mapping(program, grid, *operands), columns, threads
    to.threads("map.map", program.dtype, threads, *arguments, form=form)


LOWERINGS = [map_]
