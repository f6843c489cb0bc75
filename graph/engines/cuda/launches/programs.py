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
from graph.engines.cuda.lowering import CONSTANTS, Lowering
from graph.engines.gpu.lowering import ceil_div, merged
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


def map_(to: Lowering, outs: Sequence[Tensor], ins: Sequence[Tensor], program: Program) -> None:
    if not outs[0].size:
        return
    tensors = merged([*outs, *[t.broadcast(outs[0].shape) for t in ins]])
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
